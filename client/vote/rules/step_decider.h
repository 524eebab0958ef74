// Turns the members' merged reports of a step into the verdict for one parameter set.
#ifndef GRADSYNC_CLIENT_VOTE_RULES_STEP_DECIDER_H_
#define GRADSYNC_CLIENT_VOTE_RULES_STEP_DECIDER_H_

#include <cstdint>
#include <string>

#include "client/vote/rules/planner.h"
#include "gradsync/v1/vote.pb.h"

namespace gradsync::internal {

// Holds all that the verdicts of one parameter set depend on: the agreed parameters and buffers,
// the planner and the count of steps. Deterministic: the same tallies give the same verdicts.
class StepDecider {
 public:
  // `id` names the parameter set within its group. `registration` is the Register message of member
  // 0.
  StepDecider(std::uint32_t id, const v1::Register& registration, std::uint32_t group_size);

  // The answer to a registration: the id, the agreed parameters and the current plan.
  [[nodiscard]] v1::Registered Registered() const;

  [[nodiscard]] const Planner& planner() const { return planner_; }

  // In these three, `tally` covers the whole group, and is one of the tallies of `ballot`.
  //
  // Whether all members have the same model. The claims have compared only the new declarations.
  [[nodiscard]] bool DeclarationsAgree(const v1::SetTally& tally, const v1::Ballot& ballot) const;
  // Whether a member would have to send a gradient again, but cannot. With gradient_as_bucket_view,
  // launching a bucket overwrites the only copy of the member's own gradients.
  [[nodiscard]] bool HasLostGradients(const v1::SetTally& tally) const;
  // Whether an active member had no gradient for a parameter that could have had one. Call it after
  // Decide(), which adopts any new parameters.
  [[nodiscard]] bool HasMissingGradients(const v1::SetTally& tally) const;

  // Decides a step, and revises the plan for the next. `first` is the report of member 0, or null
  // if that follows. `divisor` is what the sum of the gradients is divided by.
  v1::SetVerdict Decide(const v1::SetTally& tally, const v1::SetReport* first,
                        std::uint32_t divisor);

 private:
  // Adopts the parameters and buffers that the members declared anew in this step, if any. New
  // parameters start a new plan, which goes into `verdict.redeclared`.
  void Redeclare(const v1::SetTally& tally, const v1::SetReport* first, v1::SetVerdict& verdict);

  std::uint32_t id_;
  std::uint32_t group_size_;
  std::uint64_t bucket_bytes_;
  v1::Parameters parameters_;
  std::uint64_t buffers_hash_;
  std::string differentiable_;  // The bitmap of the parameters whose dtype can have a gradient.
  Planner planner_;
  std::uint64_t steps_ = 0;
  // The steps in which a member said that it had applied gradients that bypassed the wrapper.
  std::uint64_t steps_after_bypass_ = 0;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_VOTE_RULES_STEP_DECIDER_H_
