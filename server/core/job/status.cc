#include "server/core/job/status.h"

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "server/core/findings/descriptions.h"

namespace gradsync::server {

v1::RankState StateOf(const Rank& rank, Time now) {
  if (rank.left()) return rank.raised() ? v1::RANK_STATE_RAISED : v1::RANK_STATE_FINISHED;
  if (rank.dead()) return v1::RANK_STATE_DIED;
  if (!rank.connected) return v1::RANK_STATE_EXPECTED;
  const bool silent = rank.broken() || rank.QuietFor(kMissedHeartbeats, now);
  return silent ? v1::RANK_STATE_SILENT : v1::RANK_STATE_RUNNING;
}

v1::RankStatus StatusOf(const Rank& rank, Time now) {
  v1::RankStatus status;
  *status.mutable_process() = rank.process;
  status.set_state(StateOf(rank, now));
  status.set_phase(rank.phase);
  status.set_steps(rank.steps);
  status.set_activity(DescribeRank(rank, now));
  return status;
}

v1::JobStatus StatusOf(const v1::JobSummary& summary) {
  v1::JobStatus status;
  status.mutable_key()->set_name(summary.name());
  status.mutable_key()->set_generation(summary.generation());
  status.mutable_key()->set_world_size(summary.world_size());
  status.set_state(summary.state());
  *status.mutable_summary() = summary;
  return status;
}

bool FilterSelects(const std::string& job, const std::string& id, const std::string& name) {
  return job.empty() || job == id || job == name;
}

absl::Status NoSuchJob(const std::string& job) {
  return absl::NotFoundError("there is no job named " + Quote(job));
}

absl::Status NotRunning(const std::string& name, v1::JobState state) {
  return absl::FailedPreconditionError(
      absl::StrCat("job ", Quote(name), " is not running: it is ", StateName(state)));
}

const char* StateName(v1::JobState state) {
  switch (state) {
    case v1::JOB_STATE_RUNNING:
      return "running";
    case v1::JOB_STATE_FINISHED:
      return "finished";
    case v1::JOB_STATE_STOPPED:
      return "stopped";
    case v1::JOB_STATE_SUPERSEDED:
      return "superseded";
    case v1::JOB_STATE_ABANDONED:
      return "abandoned";
    case v1::JOB_STATE_INTERRUPTED:
      return "interrupted";
    case v1::JOB_STATE_SIGNALLED:
      return "signalled";
    default:
      return "unknown";
  }
}

}  // namespace gradsync::server
