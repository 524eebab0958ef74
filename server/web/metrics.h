// Prometheus's text format. docs/operations.md lists the metrics.
#ifndef GRADSYNC_SERVER_WEB_METRICS_H_
#define GRADSYNC_SERVER_WEB_METRICS_H_

#include <cstddef>
#include <span>
#include <string>

#include "gradsync/v1/admin.pb.h"
#include "server/service/counters.h"

namespace gradsync::server {

// Only so many jobs, the largest, get series of their own.
inline constexpr std::size_t kMaxJobsInMetrics = 100;

// Of `jobs`, only the live ones count.
std::string RenderMetrics(std::span<const v1::JobSummary> jobs, const Counters& counters,
                          bool history_is_failing);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_WEB_METRICS_H_
