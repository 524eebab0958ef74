#include "client/vote/rules/decider.h"

#include <algorithm>
#include <utility>

#include "client/vote/rules/claims.h"
#include "common/phases.h"
#include "common/protocol.h"

namespace gradsync::internal {

Decision Decider::Decide(const v1::Operation& first, v1::Ballot ballot) {
  if (IsStepOrFollow(first)) return DecideStep(first.step(), ballot);
  v1::Answer answer;
  if (first.has_register_set()) {
    ++last_set_;
    const auto added = sets_.try_emplace(last_set_, last_set_, first.register_set(), group_size_);
    *answer.mutable_registered() = added.first->second.Registered();
  } else if (first.has_exchange()) {
    answer.mutable_exchanged()->mutable_runs()->Swap(ballot.mutable_runs());
  } else if (!policy_.tolerates_mismatch && !SizesFit(ballot.sizes())) {
    return NewRefusal(v1::REFUSAL_REASON_OPERATIONS_DIFFER, "the tensors' sizes do not fit");
  } else {
    answer.mutable_matched()->mutable_shapes()->Swap(ballot.mutable_shapes());
  }
  return answer;
}

Decision Decider::DecideStep(const v1::Step& first, const v1::Ballot& ballot) {
  v1::Answer answer;
  if (ballot.sets().empty()) {
    answer.mutable_all_joined()->set_last_member(ballot.last_joined());
    return answer;
  }
  *answer.mutable_launch_order() = ballot.launch_order();
  if (ballot.refusing_uneven().empty()) return DecideSets(first, ballot, std::move(answer));
  *answer.mutable_uneven()->mutable_joined_members() = ballot.refusing_uneven();
  for (const v1::SetTally& tally : ballot.sets()) answer.mutable_uneven()->add_sets(tally.set());
  return answer;
}

Decision Decider::DecideSets(const v1::Step& first, const v1::Ballot& ballot, v1::Answer answer) {
  v1::Verdict& verdict = *answer.mutable_verdict();
  for (int i = 0; i < ballot.sets_size(); ++i) {
    const v1::SetTally& tally = ballot.sets(i);
    const auto found = sets_.find(tally.set());
    if (found == sets_.end()) {
      return NewRefusal(v1::REFUSAL_REASON_PROTOCOL_ERROR,
                        "other ranks still train a model that the group's first rank has dropped");
    }
    StepDecider& set = found->second;
    if (!set.DeclarationsAgree(tally, ballot)) return NewRefusal(v1::REFUSAL_REASON_MODELS_DIFFER);
    if (set.HasLostGradients(tally)) return NewRefusal(v1::REFUSAL_REASON_LATE_GRADIENT);
    const std::uint32_t uncounted =
        std::min(ballot.uncounted() + tally.uncounted(), group_size_ - 1);
    *verdict.add_sets() = set.Decide(tally, i < first.reports_size() ? &first.reports(i) : nullptr,
                                     group_size_ - uncounted);
    if (policy_.refuses_missing_gradients && set.HasMissingGradients(tally)) {
      return NewRefusal(v1::REFUSAL_REASON_MISSING_GRADIENT);
    }
  }
  if (ballot.timed() == group_size_) verdict.set_slowest_member(ballot.slowest_member());
  if (ballot.timed() == group_size_ && std::exchange(has_timed_step_, true)) {
    verdict.set_wait_us(MeanWait(ballot.total_work_us(), ballot.longest_work_us(), group_size_));
  }
  return answer;
}

}  // namespace gradsync::internal
