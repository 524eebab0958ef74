// Renders the daemon's metrics in Prometheus's text format.
#ifndef GRADSYNC_SERVER_WEB_METRICS_H_
#define GRADSYNC_SERVER_WEB_METRICS_H_

#include <cstddef>
#include <span>
#include <string>

#include "gradsync/v1/admin.pb.h"
#include "server/service/counters.h"

namespace gradsync::server {

// Only this many jobs, those with the most ranks, get time series of their own.
inline constexpr std::size_t kMaxJobsInMetrics = 100;

// Returns the body of /metrics. Jobs that have ended are ignored.
std::string RenderMetrics(std::span<const v1::JobSummary> jobs, const Counters& counters,
                          bool history_is_failing);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_WEB_METRICS_H_
