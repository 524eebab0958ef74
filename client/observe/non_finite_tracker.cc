#include "client/observe/non_finite_tracker.h"

#include <algorithm>
#include <atomic>

namespace gradsync::internal {
namespace {

constexpr std::size_t kStepsRemembered = 16;
constexpr std::size_t kMaxNamesSent = 32;

}  // namespace

void NonFiniteTracker::Commit(std::uint64_t step, bool loss_scaled) {
  committed_[mark_] = {step, loss_scaled};
  if (committed_.size() > kStepsRemembered) committed_.erase(committed_.begin());
}

void NonFiniteTracker::NextMark() {
  if (++mark_ != 0) return;
  mark_ = 1;
  committed_.clear();
}

NonFiniteTracker::BadStep NonFiniteTracker::Classify(const CommittedStep& step) {
  if (!last_bad_step_ || step.number > *last_bad_step_ + 1) {
    bad_steps_in_a_row_ = 0;
    run_is_reported_ = false;
  }
  last_bad_step_ = step.number;
  ++bad_steps_in_a_row_;
  BadStep bad{.is_routine = step.loss_scaled && bad_steps_in_a_row_ < kRoutineOverflowSteps};
  bad.observation.set_step(step.number);
  bad.observation.set_quiet(bad.is_routine || std::exchange(run_is_reported_, true));
  bad.observation.set_overflowed_steps(step.loss_scaled && !bad.is_routine ? bad_steps_in_a_row_
                                                                           : 0);
  return bad;
}

std::vector<NonFiniteTracker::BadStep> NonFiniteTracker::Collect(
    const v1::Parameters& parameters, std::span<const std::uint32_t> arrival_order) {
  std::map<std::uint32_t, std::vector<std::uint32_t>> raised;  // By mark.
  for (std::uint32_t index = 0; index < count_; ++index) {
    const std::atomic_ref<std::uint32_t> word(*flag(index));
    if (word.load(std::memory_order_relaxed) != 0) raised[word.exchange(0)].push_back(index);
  }

  std::vector<BadStep> bad_steps;
  for (auto& [mark, indices] : raised) {
    const auto step = committed_.find(mark);
    if (step == committed_.end()) continue;
    // A GPU may raise more flags for a step after an earlier call has reported that step.
    if (last_bad_step_ && step->second.number <= *last_bad_step_) continue;
    std::vector<std::size_t> position(count_, arrival_order.size());
    for (std::size_t i = 0; i < arrival_order.size(); ++i) position[arrival_order[i]] = i;
    std::ranges::sort(indices, {}, [&](std::uint32_t i) { return std::pair(position[i], i); });

    v1::NonFinite& observation = bad_steps.emplace_back(Classify(step->second)).observation;
    observation.set_parameter_count(indices.size());
    indices.resize(std::min(indices.size(), kMaxNamesSent));
    for (const std::uint32_t index : indices) {
      observation.add_parameters(parameters.specs(static_cast<int>(index)).name());
    }
  }
  return bad_steps;
}

}  // namespace gradsync::internal
