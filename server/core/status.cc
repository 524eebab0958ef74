#include "server/core/status.h"

#include "server/core/detectors/evidence.h"

namespace gradsync::server {
namespace {

v1::RankState StateOf(const Rank& rank, Time now) {
  if (rank.left()) return rank.raised() ? v1::RANK_STATE_RAISED : v1::RANK_STATE_FINISHED;
  if (rank.dead()) return v1::RANK_STATE_DIED;
  if (!rank.connected) return v1::RANK_STATE_EXPECTED;
  const bool silent = rank.broken() || rank.QuietFor(kMissedHeartbeats, now);
  return silent ? v1::RANK_STATE_SILENT : v1::RANK_STATE_RUNNING;
}

}  // namespace

v1::RankStatus StatusOf(const Rank& rank, Time now) {
  v1::RankStatus status;
  *status.mutable_process() = rank.process;
  status.set_state(StateOf(rank, now));
  status.set_phase(rank.phase);
  status.set_steps(rank.steps);
  status.set_activity(DescribeRank(rank, now));
  return status;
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
    default:
      return "unknown";
  }
}

}  // namespace gradsync::server
