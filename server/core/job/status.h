// Puts the core's state into the terms of the admin service.
#ifndef GRADSYNC_SERVER_CORE_JOB_STATUS_H_
#define GRADSYNC_SERVER_CORE_JOB_STATUS_H_

#include <string>

#include "absl/status/status.h"
#include "gradsync/v1/admin.pb.h"
#include "server/core/base/clock_types.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

v1::RankState StateOf(const Rank& rank, Time now);
v1::RankStatus StatusOf(const Rank& rank, Time now);

// With the key, the state and the summary, but nothing more.
v1::JobStatus StatusOf(const v1::JobSummary& summary);

// Whether `job` is the id or the name, or empty.
bool Chooses(const std::string& job, const std::string& id, const std::string& name);

absl::Status NoSuchJob(const std::string& job);
absl::Status NotRunning(const std::string& name, v1::JobState state);

// Such as "running".
const char* StateName(v1::JobState state);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_JOB_STATUS_H_
