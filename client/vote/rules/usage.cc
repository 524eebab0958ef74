#include "client/vote/rules/usage.h"

#include <algorithm>
#include <bit>

namespace gradsync::internal {
namespace {

// The steps that are remembered, and the latest of them over which uses are counted.
constexpr int kHistory = 32;
constexpr int kWindow = 16;
// If a parameter is used, or frozen, in this many steps in a row, the change is taken to be
// lasting.
constexpr int kStreak = 3;
// A backward that raises makes gradients late just once, so a late parameter is held only for a
// while. Each further late gradient makes that while four times as long.
constexpr std::uint32_t kFirstHoldSteps = 64;
constexpr std::uint32_t kLongestHoldSteps = 1U << 28U;
constexpr std::uint32_t kSparseDeferralSteps = 32;

int CountLatest(std::uint32_t history, int steps) {
  return std::popcount(history & ((1U << static_cast<unsigned>(steps)) - 1));
}

}  // namespace

bool Usage::Observe(const Sample& sample) {
  const Tier before = tier();
  const bool first = samples_ == 0;
  // The first use after a freeze, or after a whole history without any use, starts the history
  // afresh.
  if (frequency_ == Tier::kDeferred && sample.used_by_any && (used_by_any_ == 0 || frozen_ != 0)) {
    began_at_unfreeze_ = frozen_ != 0;
    used_by_any_ = used_by_all_ = frozen_ = 0;
    samples_ = 0;
  }
  used_by_any_ = (used_by_any_ << 1U) | (sample.used_by_any ? 1U : 0U);
  used_by_all_ = (used_by_all_ << 1U) | (sample.used_by_all ? 1U : 0U);
  frozen_ = (frozen_ << 1U) | (sample.frozen && !sample.used_by_any ? 1U : 0U);
  samples_ = std::min(samples_ + 1, kHistory);

  if (!first) {
    Reconsider();
  } else if (sample.used_by_any) {
    frequency_ = sample.used_by_all ? Tier::kCommon : Tier::kOccasional;
  }

  repeated_ |= sample.repeated;
  if (sample.late) {
    last_hold_steps_ = std::clamp(last_hold_steps_ * 4, kFirstHoldSteps, kLongestHoldSteps);
    late_steps_left_ = last_hold_steps_;
  } else if (late_steps_left_ > 0) {
    --late_steps_left_;
  }
  if (sample.sparse) {
    sparse_steps_left_ = kSparseDeferralSteps;
  } else if (sparse_steps_left_ > 0 && sample.used_by_any) {
    --sparse_steps_left_;
  }

  const bool sent_twice = sample.late || sample.repeated || sample.sparse;
  const bool used_since_unfreeze = began_at_unfreeze_ && samples_ == kStreak;
  return tier() != before && (sent_twice || used_since_unfreeze);
}

void Usage::Reconsider() {
  const int window = std::min(samples_, kWindow);
  const int uses = CountLatest(used_by_any_, window);
  const int misses = window - CountLatest(used_by_all_, window);
  const bool rare = (window >= kWindow / 2 && uses * 8 <= window) ||  //
                    std::countr_one(frozen_) >= kStreak;
  if (frequency_ == Tier::kDeferred) {
    const bool used_in_every_step = samples_ >= kStreak && uses == window;
    if (used_in_every_step || (uses >= kWindow / 2 && !rare)) {
      frequency_ = misses == 0 ? Tier::kCommon : Tier::kOccasional;
    }
  } else if (rare) {
    frequency_ = Tier::kDeferred;
  } else if (frequency_ == Tier::kCommon) {
    if (misses >= 2 && misses * 4 >= window) frequency_ = Tier::kOccasional;
  } else if (std::countr_one(used_by_all_) == kHistory) {
    frequency_ = Tier::kCommon;
  }
}

void Usage::Save(v1::PlannerState::Parameter& state) const {
  state.set_frequency(static_cast<std::uint32_t>(frequency_));
  state.set_used_by_any(used_by_any_);
  state.set_used_by_all(used_by_all_);
  state.set_frozen(frozen_);
  state.set_samples(samples_);
  state.set_began_at_unfreeze(began_at_unfreeze_);
  state.set_repeated(repeated_);
  state.set_late_steps_left(late_steps_left_);
  state.set_last_hold_steps(last_hold_steps_);
  state.set_sparse_steps_left(sparse_steps_left_);
}

void Usage::Restore(const v1::PlannerState::Parameter& state) {
  frequency_ = TierNumbered(state.frequency());
  used_by_any_ = state.used_by_any();
  used_by_all_ = state.used_by_all();
  frozen_ = state.frozen();
  samples_ = static_cast<int>(std::min<std::uint32_t>(state.samples(), kHistory));
  began_at_unfreeze_ = state.began_at_unfreeze();
  repeated_ = state.repeated();
  late_steps_left_ = state.late_steps_left();
  last_hold_steps_ = state.last_hold_steps();
  sparse_steps_left_ = state.sparse_steps_left();
}

Tier TierNumbered(std::uint32_t number) {
  return static_cast<Tier>(std::min(number, static_cast<std::uint32_t>(Tier::kDeferred)));
}

Tier Usage::tier() const {
  if (frequency_ == Tier::kDeferred || sparse_steps_left_ > 0) return Tier::kDeferred;
  return repeated_ || late_steps_left_ > 0 ? Tier::kHeld : frequency_;
}

}  // namespace gradsync::internal
