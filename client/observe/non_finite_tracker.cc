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

BadStep BadStepRun::Add(std::uint64_t step, bool loss_scaled,
                        std::span<const std::string> parameters) {
  if (!last_ || step > *last_ + 1) *this = {};
  last_ = step;
  ++length_;
  BadStep bad{.is_routine = loss_scaled && length_ < kRoutineOverflowSteps};
  bad.observation.set_step(step);
  bad.observation.set_quiet(bad.is_routine || std::exchange(is_reported_, true));
  bad.observation.set_overflowed_steps(loss_scaled && !bad.is_routine ? length_ : 0);
  bad.observation.set_parameter_count(parameters.size());
  for (const std::string& name : parameters.first(std::min(parameters.size(), kMaxNamesSent))) {
    bad.observation.add_parameters(name);
  }
  return bad;
}

std::vector<BadStep> NonFiniteTracker::Collect(const v1::Parameters& parameters,
                                               std::span<const std::uint32_t> arrival_order) {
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
    if (run_.Covers(step->second.number)) continue;
    std::vector<std::size_t> position(count_, arrival_order.size());
    for (std::size_t i = 0; i < arrival_order.size(); ++i) position[arrival_order[i]] = i;
    std::ranges::sort(indices, {}, [&](std::uint32_t i) { return std::pair(position[i], i); });

    std::vector<std::string> names;
    for (const std::uint32_t index : indices) {
      names.push_back(parameters.specs(static_cast<int>(index)).name());
    }
    bad_steps.push_back(run_.Add(step->second.number, step->second.loss_scaled, names));
  }
  return bad_steps;
}

}  // namespace gradsync::internal
