// Sorts one parameter into a tier by how its gradient has behaved in recent steps. The tier says
// when the parameter's bucket is launched.
#ifndef GRADSYNC_CLIENT_VOTE_RULES_USAGE_H_
#define GRADSYNC_CLIENT_VOTE_RULES_USAGE_H_

#include <cstdint>

#include "gradsync/v1/model.pb.h"

namespace gradsync::internal {

// The tiers, in launch order. Parameters of different tiers never share a bucket.
enum class Tier : std::uint8_t {
  // Launched during backward. Every rank nearly always has a gradient.
  kCommon,
  // Launched during backward, but after the common buckets, which a missing gradient would delay.
  kOccasional,
  // Launched when backward ends, because the gradient may still change after it first arrives.
  kHeld,
  // Launched after the verdict, and only if used. For frozen, rarely used and sparse gradients.
  kDeferred,
};

// The tier with this value, or kDeferred if there is none.
Tier TierNumbered(std::uint32_t number);

// The recent history of one parameter. Entering a tier takes clearly more use than staying in that
// tier, so that noise does not move the parameter back and forth.
class Usage {
 public:
  // The parameter's bits in one StepSummary.
  struct Sample {
    bool used_by_any;
    bool used_by_all;
    bool frozen;
    bool late;
    bool repeated;
    bool sparse;
  };

  // Adds a step. Returns true if the tier has changed and the plan should adopt the change at once:
  // the gradient was late, repeated or sparse, or has come in every step since it was unfrozen.
  bool Observe(const Sample& sample);

  Tier tier() const;

  void Save(v1::PlannerState::Parameter& state) const;
  void Restore(const v1::PlannerState::Parameter& state);

 private:
  // Updates `frequency_` from the history.
  void Reconsider();

  // The tier that the frequency of use alone would give. Never kHeld.
  Tier frequency_ = Tier::kDeferred;
  // These three have one bit for each of the last `samples_` steps, with the latest step lowest.
  std::uint32_t used_by_any_ = 0;
  std::uint32_t used_by_all_ = 0;
  std::uint32_t frozen_ = 0;
  int samples_ = 0;
  bool began_at_unfreeze_ = false;  // The history began when the parameter was unfrozen.

  bool repeated_ = false;  // Once set, the parameter is never launched during backward again.
  std::uint32_t late_steps_left_ = 0;    // Further steps for which the parameter is held.
  std::uint32_t last_hold_steps_ = 0;    // The length of its last hold for a late gradient.
  std::uint32_t sparse_steps_left_ = 0;  // Further uses for which it is deferred as sparse.
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_VOTE_RULES_USAGE_H_
