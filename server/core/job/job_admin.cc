// The methods of Job that serve operators.

#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "server/core/base/limits.h"
#include "server/core/findings/descriptions.h"
#include "server/core/findings/evidence.h"
#include "server/core/job/job.h"
#include "server/core/job/status.h"

namespace gradsync::server {

absl::Status Job::Abort(const std::string& reason, Time now, Effects& effects) {
  if (state() != v1::JOB_STATE_RUNNING) return NotRunning(key_.name(), state());
  const std::string summary = absl::StrCat(
      "an operator stopped the job", reason.empty() ? "." : ": ", Clip(reason, kMaxTextBytes));
  Stop(NewFinding(v1::FINDING_KIND_ABORTED, v1::SEVERITY_STOP, summary, {}, roster_), now, effects);
  return absl::OkStatus();
}

void Job::RequestStacks(Effects& effects) {
  for (Rank& rank : roster_) {
    rank.latest_stack.clear();
    rank.owes_stack = rank.has_stacks;
    if (rank.stream && !rank.left()) effects.SendTo(*rank.stream).mutable_stack_request();
  }
}

bool Job::AwaitsStacks(Time now) const {
  return std::ranges::any_of(roster_, [&](const Rank& rank) {
    return rank.owes_stack && StateOf(rank, now) == v1::RANK_STATE_RUNNING;
  });
}

v1::GetStacksResponse Job::Stacks(Time now) const {
  Tally locations;
  for (const Rank& rank : roster_) {
    const bool unanswered = rank.owes_stack && !rank.ended();
    std::string location =
        absl::StrCat(DescribeRank(rank, now), "\n",
                     unanswered ? "it did not send its stack" : rank.latest_stack);
    absl::StripTrailingAsciiWhitespace(&location);
    locations.Add(rank.process.rank(), std::move(location));
  }
  v1::GetStacksResponse response;
  for (const auto& [observation, ranks] : locations.Entries()) {
    v1::Evidence& location = *response.add_places();
    location.set_observation(observation);
    location.mutable_ranks()->Add(ranks.begin(), ranks.end());
  }
  return response;
}

v1::JobState Job::state() const {
  if (signal_ != 0) return v1::JOB_STATE_SIGNALLED;
  if (stopped()) return v1::JOB_STATE_STOPPED;
  if (superseded_ || restarting_) return v1::JOB_STATE_SUPERSEDED;
  const bool finished = std::ranges::all_of(roster_, [](const Rank& rank) {
    return rank.left() && !rank.raised() && (!rank.exit || rank.exit->clean());
  });
  if (finished) return v1::JOB_STATE_FINISHED;
  return has_streams() ? v1::JOB_STATE_RUNNING : v1::JOB_STATE_ABANDONED;
}

v1::JobSummary Job::Summary(Time now) const {
  v1::JobSummary summary = origin_.job;
  summary.set_name(key_.name());
  summary.set_generation(key_.generation());
  summary.set_world_size(key_.world_size());
  summary.set_state(state());
  summary.set_live(has_streams());
  summary.set_last_seen_unix_ms(has_streams() ? unix_ms_ : last_detached_unix_ms_);
  std::uint32_t silent = 0;
  for (const Rank& rank : roster_) {
    summary.set_steps(std::max(summary.steps(), rank.steps));
    if (StateOf(rank, now) == v1::RANK_STATE_SILENT) ++silent;
  }
  summary.set_silent_ranks(silent);
  summary.clear_since_last_step_ms();
  groups_.DescribePace(now, summary);
  finding_log_.Describe(summary);
  summary.set_signal(signal_);
  if (signal_ != 0) summary.set_headline("ended by " + DescribeSignal(signal_));
  return summary;
}

v1::JobStatus Job::Status(Time now) const {
  v1::JobStatus status = StatusOf(Summary(now));
  for (const Rank& rank : roster_) *status.add_ranks() = StatusOf(rank, now);
  groups_.DescribeSets(status);
  finding_log_.Describe(status);
  return status;
}

v1::GetJobResponse Job::Detail(Time now) const {
  v1::GetJobResponse detail;
  *detail.mutable_job() = Status(now);
  groups_.DescribeTimelines(detail);
  return detail;
}

}  // namespace gradsync::server
