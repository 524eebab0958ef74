// Describes ranks and jobs in the terms of the admin service.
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

// A status with only the job's key, state and summary filled in.
v1::JobStatus StatusOf(const v1::JobSummary& summary);

// Whether an operator's filter `job` selects the job with this id and name. An empty filter selects
// every job.
bool FilterSelects(const std::string& job, const std::string& id, const std::string& name);

// The errors for an operator who names an unknown job, or acts on a job that has ended.
absl::Status NoSuchJob(const std::string& job);
absl::Status NotRunning(const std::string& name, v1::JobState state);

// Such as "running".
const char* StateName(v1::JobState state);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_JOB_STATUS_H_
