#include "client/reduce/join.h"

#include <utility>

#include "client/reduce/step.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

absl::Status AfterStep(const JoinOptions& options) {
  return options.after_step ? options.after_step() : absl::OkStatus();
}

// Buckets that were launched before a backward raised hold real gradients, and only a report can
// have them reduced again. So the rank skips that step in place of following it. Returns whether
// there was such a step.
absl::StatusOr<bool> SkipUnfinishedStep(const JoinOptions& options) {
  GRADSYNC_ASSIGN_OR_RETURN(const auto reducers, options.before_step());
  std::vector<Participant> unfinished;
  for (const std::shared_ptr<Reducer>& reducer : reducers) {
    if (reducer->queue().launched() == 0) continue;
    reducer->AbandonBackward();
    unfinished.push_back({reducer, Role::kSkip, options.stream, options.leave_divisor});
  }
  GRADSYNC_RETURN_IF_ERROR(Step::Take(unfinished, nullptr));
  GRADSYNC_RETURN_IF_ERROR(AfterStep(options));
  return !unfinished.empty();
}

}  // namespace

absl::StatusOr<std::optional<int>> FollowOneStep(GroupClient& group, const JoinOptions& options,
                                                 std::uint64_t followed) {
  GRADSYNC_ASSIGN_OR_RETURN(const auto reducers, options.before_step());
  v1::Operation operation;
  v1::Follow& follow = *operation.mutable_follow();
  follow.set_steps_followed(followed);
  follow.set_leave_divisor(options.leave_divisor);
  follow.set_refuse_uneven(options.refuse_uneven);

  std::optional<int> last_member;
  {
    const ScopedWait wait(group.coordinator()->activity(), group.WaitFor("join()"), options.stream);
    GRADSYNC_ASSIGN_OR_RETURN(const v1::Answer answer, group.Ask(std::move(operation)));
    if (answer.has_all_joined()) {
      last_member = static_cast<int>(answer.all_joined().last_member());
    } else {
      GRADSYNC_RETURN_IF_ERROR(Step::Follow(group, reducers, answer, options.stream));
    }
  }
  GRADSYNC_RETURN_IF_ERROR(AfterStep(options));
  return last_member;
}

absl::StatusOr<int> FollowToTheEnd(GroupClient& group, const JoinOptions& options,
                                   std::uint64_t followed) {
  GRADSYNC_ASSIGN_OR_RETURN(const bool skipped, SkipUnfinishedStep(options));
  if (skipped) ++followed;
  while (true) {
    GRADSYNC_ASSIGN_OR_RETURN(const auto last_member, FollowOneStep(group, options, followed++));
    if (last_member.has_value()) return *last_member;
  }
}

}  // namespace gradsync::internal
