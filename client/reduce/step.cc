#include "client/reduce/step.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

// One group's share of a backward.
struct GroupStep {
  GroupClient* group = nullptr;
  std::vector<std::size_t> positions;  // Of its participants, by set id.
  std::uint64_t request = 0;
};

std::vector<GroupStep> SplitByGroup(std::span<const Participant> participants) {
  std::vector<std::size_t> order(participants.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [&](std::size_t a, std::size_t b) {
    const Reducer& x = *participants[a].reducer;
    const Reducer& y = *participants[b].reducer;
    return &x.group() == &y.group() ? x.id() < y.id() : x.group().Precedes(y.group());
  });
  std::vector<GroupStep> steps;
  for (const std::size_t position : order) {
    GroupClient* group = &participants[position].reducer->group();
    if (steps.empty() || steps.back().group != group) steps.push_back({.group = group});
    steps.back().positions.push_back(position);
  }
  return steps;
}

// Once a verdict is out, the others count on this rank's transfers. Any failure ends the job.
absl::Status Committed(GroupClient& group, const absl::Status& status) {
  return status.ok() ? status : group.link()->ExplainFailure(status);
}

absl::StatusOr<std::shared_ptr<Reducer>> FindSet(GroupClient& group, std::uint32_t id) {
  if (auto set = group.Sets().extract(id)) return set.mapped();
  return absl::FailedPreconditionError(
      "the other ranks still train a model that this joined rank has dropped");
}

absl::Status DiscardSet(GroupClient& group, std::uint32_t id, Stream stream) {
  GRADSYNC_ASSIGN_OR_RETURN(const auto set, FindSet(group, id));
  GRADSYNC_RETURN_IF_ERROR(set->Discard(stream));
  set->AbandonBackward();
  return absl::OkStatus();
}

absl::Status RefuseStep(GroupClient& group, const v1::Uneven& uneven, Stream stream) {
  for (const std::uint32_t id : uneven.sets()) {
    GRADSYNC_RETURN_IF_ERROR(Committed(group, DiscardSet(group, id, stream)));
  }
  return absl::OutOfRangeError(absl::StrCat("Detected at least one rank that exhausted inputs (",
                                            absl::StrJoin(uneven.joined_ranks(), ", "),
                                            "). Throwing across all ranks."));
}

absl::Status FinishGroup(const GroupStep& step, std::span<const Participant> participants,
                         const std::function<absl::Status(std::size_t)>& prepare) {
  // Only the first set's buckets fly ahead of the verdict. Sets take turns, because every rank must
  // launch the work of different NCCL communicators in one order.
  const Participant& first = participants[step.positions.front()];
  GRADSYNC_RETURN_IF_ERROR(Committed(*step.group, first.reducer->Send(first.stream)));
  const Poll health = [&] { return first.reducer->transport_health(); };
  GRADSYNC_ASSIGN_OR_RETURN(v1::Answer answer, step.group->link()->Await(step.request, health));
  if (answer.has_uneven()) return RefuseStep(*step.group, answer.uneven(), first.stream);

  if (step.positions.front() == 0) {
    step.group->link()->summary().AddWait(std::chrono::microseconds(answer.verdict().wait_us()));
  }
  auto& verdicts = *answer.mutable_verdict()->mutable_sets();
  for (const std::size_t position : step.positions) {
    const auto& [reducer, role, stream] = participants[position];
    const auto verdict = std::ranges::find(verdicts, reducer->id(), &v1::SetVerdict::set);
    if (verdict == verdicts.end()) continue;
    absl::Status status = reducer->Accept(*verdict, stream);
    if (status.ok()) status = prepare(position);
    if (status.ok()) status = reducer->Complete(stream);
    GRADSYNC_RETURN_IF_ERROR(Committed(*step.group, status));
  }
  return absl::OkStatus();
}

absl::Status FollowVerdict(GroupClient& group, const v1::Verdict& verdict, Stream stream) {
  for (const v1::SetVerdict& set_verdict : verdict.sets()) {
    GRADSYNC_ASSIGN_OR_RETURN(const auto set, FindSet(group, set_verdict.set()));
    set->Follow();
    GRADSYNC_RETURN_IF_ERROR(set->Accept(set_verdict, stream));
    GRADSYNC_RETURN_IF_ERROR(set->Complete(stream));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status FinishBackward(std::span<const Participant> participants,
                            const std::function<absl::Status(std::size_t)>& prepare) {
  if (participants.empty()) return absl::OkStatus();
  const GroupClient& group = participants.front().reducer->group();
  ActivityTracker& progress = group.link()->progress();
  Stream stream = participants.front().stream;
  const std::optional<v1::PhaseTimes> times =
      progress.EndBackward(group.WaitFor("the averaging of gradients"), stream);
  const absl::Cleanup end_backward = [&] {
    for (const Participant& participant : participants) participant.reducer->AbandonBackward();
    progress.EndStep(stream);
  };

  std::vector<GroupStep> steps = SplitByGroup(participants);
  for (GroupStep& step : steps) {
    v1::Operation operation;
    for (const std::size_t position : step.positions) {
      v1::SetReport& report = *operation.mutable_step()->add_reports();
      report = participants[position].reducer->Report(participants[position].role);
      if (times) *report.mutable_times() = *times;
    }
    step.request = step.group->Submit(std::move(operation));
  }

  // Every group has been told of this step, so one's refusal must not strand the others.
  absl::Status status;
  for (const GroupStep& step : steps) status.Update(FinishGroup(step, participants, prepare));
  return status;
}

absl::StatusOr<bool> SkipOpenSteps(GroupClient& group, JoinOptions options, Stream stream) {
  std::vector<Participant> open;
  for (const auto& [id, set] : group.Sets()) {
    if (!set->step_is_open()) continue;
    set->AbandonBackward();
    set->SetLeaveDivisor(options.leave_divisor);
    open.push_back({set, Role::kSkip, stream});
  }
  GRADSYNC_RETURN_IF_ERROR(
      FinishBackward(open, [](std::size_t /*position*/) { return absl::OkStatus(); }));
  return !open.empty();
}

absl::StatusOr<std::optional<int>> FollowStep(GroupClient& group, JoinOptions options,
                                              std::uint64_t followed, Stream stream) {
  const ScopedWait wait(group.link()->progress(), group.WaitFor("join()"), stream);
  v1::Operation operation;
  v1::Follow& follow = *operation.mutable_follow();
  follow.set_steps_followed(followed);
  follow.set_leave_divisor(options.leave_divisor);
  follow.set_refuse_uneven(options.refuse_uneven);
  GRADSYNC_ASSIGN_OR_RETURN(const v1::Answer answer, group.Ask(std::move(operation)));
  if (answer.has_all_joined()) return static_cast<int>(answer.all_joined().last_member());
  if (answer.has_uneven()) return RefuseStep(group, answer.uneven(), stream);
  GRADSYNC_RETURN_IF_ERROR(Committed(group, FollowVerdict(group, answer.verdict(), stream)));
  return std::nullopt;
}

absl::StatusOr<int> FollowSteps(GroupClient& group, JoinOptions options, Stream stream) {
  GRADSYNC_ASSIGN_OR_RETURN(const bool skipped, SkipOpenSteps(group, options, stream));
  for (std::uint64_t followed = skipped ? 1 : 0;; ++followed) {
    GRADSYNC_ASSIGN_OR_RETURN(const auto last, FollowStep(group, options, followed, stream));
    if (last.has_value()) return *last;
  }
}

}  // namespace gradsync::internal
