#include "client/reduce/step.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

std::vector<std::uint64_t> StepCounts(std::span<const Participant> participants) {
  std::vector<std::uint64_t> counts;
  counts.reserve(participants.size());
  for (const Participant& participant : participants) {
    counts.push_back(participant.reducer->steps());
  }
  return counts;
}

// The ids of the parameter sets that the answer to a step concerns.
std::vector<std::uint32_t> SetsIn(const v1::Answer& answer) {
  std::vector<std::uint32_t> ids(answer.uneven().sets().begin(), answer.uneven().sets().end());
  for (const v1::SetVerdict& verdict : answer.verdict().sets()) ids.push_back(verdict.set());
  return ids;
}

}  // namespace

absl::Status Step::LaunchOrdered(std::span<const Participant> participants) {
  for (const Participant& participant : participants) {
    participant.reducer->EndBackward(participant.role, participant.stream);
  }
  std::vector<Step> steps = SplitByGroup(participants);
  absl::Cleanup abandon = [&] {
    for (const Participant& participant : participants) participant.reducer->AbandonBackward();
    for (const Step& step : steps) step.launch_order().AbandonBackward(/*raised=*/true);
  };
  for (Step& step : steps) GRADSYNC_RETURN_IF_ERROR(step.LaunchScheduled());
  // A hook that was not scheduled may use any group, so it comes after every group's schedule.
  for (const Step& step : steps) {
    for (const std::size_t position : step.positions_) {
      GRADSYNC_RETURN_IF_ERROR(participants[position].reducer->LaunchHookBeforeReport());
    }
  }
  std::move(abandon).Cancel();
  return absl::OkStatus();
}

absl::Status Step::LaunchScheduled() {
  std::vector<std::uint32_t> ids;
  ids.reserve(positions_.size());
  for (const std::size_t position : positions_)
    ids.push_back(participants_[position].reducer->id());
  return launch_order().LaunchRest(ids);
}

absl::Status Step::Take(std::span<const Participant> participants, const Prepare& prepare) {
  if (participants.empty()) return absl::OkStatus();
  const absl::Cleanup end_backward = [&] {
    for (const Participant& participant : participants) participant.reducer->AbandonBackward();
  };
  GRADSYNC_RETURN_IF_ERROR(LaunchOrdered(participants));
  const std::vector<std::uint64_t> steps_before = StepCounts(participants);
  absl::Status status = ReportAndComplete(participants, prepare);
  // One group's refusal of uneven inputs does not fail the job, or undo the other groups' steps.
  if (status.ok() || participants.front().reducer->group().coordinator()->status().ok()) {
    GRADSYNC_RETURN_IF_ERROR(FinishHooks(participants, steps_before));
  }
  return status;
}

absl::Status Step::Follow(GroupClient& group, std::span<const std::shared_ptr<Reducer>> reducers,
                          const v1::Answer& answer, Stream stream) {
  std::vector<Participant> participants;
  for (const std::uint32_t id : SetsIn(answer)) {
    const auto reducer = std::ranges::find(reducers, id, &Reducer::id);
    if (reducer == reducers.end()) {
      return group.coordinator()->ExplainFailure(absl::FailedPreconditionError(
          "the other ranks still train a model that this joined rank has dropped"));
    }
    (*reducer)->Follow(stream);
    participants.push_back({*reducer, Role::kFollow, stream});
  }
  const std::vector<std::uint64_t> steps_before = StepCounts(participants);
  for (Step& step : SplitByGroup(participants)) {
    GRADSYNC_RETURN_IF_ERROR(step.StopJobOnError(step.launch_order().Repeat(answer)));
    GRADSYNC_RETURN_IF_ERROR(step.Apply(answer, nullptr));
  }
  return FinishHooks(participants, steps_before);
}

std::vector<Step> Step::SplitByGroup(std::span<const Participant> participants) {
  std::vector<std::size_t> order(participants.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [&](std::size_t a, std::size_t b) {
    const Reducer& x = *participants[a].reducer;
    const Reducer& y = *participants[b].reducer;
    return &x.group() == &y.group() ? x.id() < y.id() : x.group().Precedes(y.group());
  });
  std::vector<Step> steps;
  for (const std::size_t position : order) {
    GroupClient& group = participants[position].reducer->group();
    if (steps.empty() || &steps.back().group_ != &group) steps.push_back({group, participants});
    steps.back().positions_.push_back(position);
  }
  return steps;
}

absl::Status Step::ReportAndComplete(std::span<const Participant> participants,
                                     const Prepare& prepare) {
  const GroupClient& group = participants.front().reducer->group();
  ActivityTracker& activity = group.coordinator()->activity();
  Stream stream = participants.front().stream;
  const std::optional<v1::PhaseTimes> times =
      activity.EndBackward(group.WaitFor("the averaging of gradients"), stream);

  std::vector<Step> steps = SplitByGroup(participants);
  for (Step& step : steps) step.Report(times);
  // Every group has been told of this step, so a failure in one must not strand the others.
  absl::Status status;
  for (Step& step : steps) status.Update(step.AwaitAndApply(prepare));
  activity.EndStep(stream);
  return status;
}

absl::Status Step::FinishHooks(std::span<const Participant> participants,
                               std::span<const std::uint64_t> steps_before) {
  for (const Step& step : SplitByGroup(participants)) {
    for (const std::size_t position : step.positions_) {
      const Participant& participant = participants[position];
      if (participant.reducer->steps() == steps_before[position]) continue;
      GRADSYNC_RETURN_IF_ERROR(participant.reducer->FinishHook(participant.role));
    }
  }
  return absl::OkStatus();
}

void Step::Report(const std::optional<v1::PhaseTimes>& times) {
  v1::Operation operation;
  for (const std::size_t position : positions_) {
    const Participant& participant = participants_[position];
    v1::SetReport& report = *operation.mutable_step()->add_reports();
    report = participant.reducer->Report();
    report.set_leave_divisor(participant.role == Role::kSkip && participant.leave_divisor);
    if (times) *report.mutable_times() = *times;
  }
  launch_order().Report(*operation.mutable_step());
  request_ = group_.Submit(std::move(operation));
}

absl::Status Step::AwaitAndApply(const Prepare& prepare) {
  // Only the first parameter set launches its remaining buckets before the verdict. The others take
  // turns after it, because all ranks must launch the work of different NCCL communicators in one
  // order. On the script's process group, the LaunchOrder has decided what precedes the verdict.
  const Participant& first = participants_[positions_.front()];
  if (!first.reducer->needs_order()) {
    GRADSYNC_RETURN_IF_ERROR(StopJobOnError(first.reducer->LaunchRest()));
  }
  const Poll health = [&] { return first.reducer->transport_->health(); };
  GRADSYNC_ASSIGN_OR_RETURN(const v1::Answer answer, group_.Await(request_, health));

  // A backward's wait counts once in the run's summary, however many groups it reached.
  if (positions_.front() == 0 && answer.has_verdict()) {
    const v1::Verdict& verdict = answer.verdict();
    group_.coordinator()->summary().AddWait(std::chrono::microseconds(verdict.wait_us()));
    const bool is_timed =
        verdict.has_slowest_member() && std::cmp_less(verdict.slowest_member(), group_.size());
    group_.coordinator()->activity().NoteVotedStep(
        is_timed ? std::optional<std::uint32_t>(group_.RankOf(verdict.slowest_member()))
                 : std::nullopt);
  }
  return Apply(answer, prepare);
}

absl::Status Step::Apply(const v1::Answer& answer, const Prepare& prepare) {
  launch_order().EndStep(answer);
  if (answer.has_uneven()) return Discard(answer.uneven());
  const auto& verdicts = answer.verdict().sets();
  for (const std::size_t position : positions_) {
    const Participant& participant = participants_[position];
    Reducer& reducer = *participant.reducer;
    const auto verdict = std::ranges::find(verdicts, reducer.id(), &v1::SetVerdict::set);
    if (verdict == verdicts.end()) continue;
    absl::Status status = reducer.Accept(*verdict, participant.stream);
    if (status.ok() && prepare) status = prepare(position);
    if (status.ok()) status = reducer.Complete(participant.stream);
    GRADSYNC_RETURN_IF_ERROR(StopJobOnError(status));
  }
  return absl::OkStatus();
}

absl::Status Step::Discard(const v1::Uneven& uneven) {
  for (const std::size_t position : positions_) {
    const Participant& participant = participants_[position];
    GRADSYNC_RETURN_IF_ERROR(StopJobOnError(participant.reducer->Discard(participant.stream)));
    participant.reducer->AbandonBackward();
  }
  std::set<int> joined;
  for (const std::uint32_t member : uneven.joined_members()) joined.insert(group_.RankOf(member));
  // The wording is that of PyTorch's own error, which scripts match.
  return absl::OutOfRangeError(absl::StrCat("Detected at least one rank that exhausted inputs (",
                                            absl::StrJoin(joined, ", "),
                                            "). Throwing across all ranks."));
}

absl::Status Step::StopJobOnError(const absl::Status& status) const {
  return status.ok() ? status : group_.coordinator()->ExplainFailure(status);
}

}  // namespace gradsync::internal
