#include "client/reduce/launch_history.h"

#include <algorithm>
#include <utility>

namespace gradsync::internal {
namespace {

// A parameter set that has missed a step is likely again after this many steps in a row.
constexpr std::uint64_t kStepsToBeLikely = 16;
constexpr std::uint64_t kStepsInPeriod = 32;
// Bounds the history of a job that keeps making new models.
constexpr std::size_t kMaxPatterns = 64;

}  // namespace

void LaunchHistory::RecentMaximum::Add(Progress value, bool begins_period) {
  if (begins_period) last_period_ = std::exchange(this_period_, {});
  this_period_ = std::max(this_period_, value);
}

Progress LaunchHistory::RecentMaximum::value() const {
  return std::max(this_period_, last_period_);
}

void LaunchHistory::Learn(std::span<const v1::SetVerdict* const> step) {
  if (next_.steps == 0) next_.sets.clear();  // The pattern was only a guess.
  Kind kind;
  const bool begins_period = next_.steps++ % kStepsInPeriod == 0;
  for (const v1::SetVerdict* verdict : step) {
    kind.push_back(verdict->set());
    SetPattern& set = next_.sets[verdict->set()];
    ++set.steps_in_a_row;
    const auto& progress = verdict->progress();
    is_plain_ &= progress.empty();
    set.end.Add(Progress::Decode(progress.empty() ? 0 : *progress.rbegin()), begins_period);
    if (!progress.empty()) set.buckets.resize(progress.size() - 1);
    for (int position = 0; position < std::ssize(set.buckets); ++position) {
      set.buckets[position].Add(Progress::Decode(progress.empty() ? 0 : progress[position]),
                                begins_period);
    }
  }
  std::erase_if(next_.sets,
                [&](const auto& entry) { return !std::ranges::binary_search(kind, entry.first); });

  if (kind != last_kind_) {
    if (others_.size() >= kMaxPatterns) others_.clear();
    others_[std::exchange(last_kind_, kind)] = next_;
    if (auto known = others_.extract(kind)) {
      next_ = std::move(known.mapped());
    } else {
      next_.steps = 0;  // The first guess is that a step of a new kind is repeated.
    }
  }

  // A new plan has other buckets, in every kind of step.
  for (const v1::SetVerdict* verdict : step) {
    if (!verdict->has_next_plan() && !verdict->has_redeclared()) continue;
    const auto forget = [&](Pattern& pattern) {
      const auto found = pattern.sets.find(verdict->set());
      if (found != pattern.sets.end()) found->second.buckets.clear();
    };
    forget(next_);
    for (auto& [other_kind, pattern] : others_) forget(pattern);
  }
}

std::vector<std::uint32_t> LaunchHistory::LikelySets() const {
  std::vector<std::uint32_t> likely;
  for (const auto& [id, set] : next_.sets) {
    if (set.steps_in_a_row >= std::min(next_.steps, kStepsToBeLikely)) likely.push_back(id);
  }
  return likely;
}

Progress LaunchHistory::ReadyAt(std::uint32_t set, std::size_t position) const {
  const auto found = next_.sets.find(set);
  if (found == next_.sets.end()) return {};
  const SetPattern& known = found->second;
  return (position < known.buckets.size() ? known.buckets[position] : known.end).value();
}

}  // namespace gradsync::internal
