#include "client/reduce/launch_order.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace gradsync::internal {

LaunchOrder::LaunchOrder(std::span<const std::shared_ptr<LaunchTraits>> expected) {
  std::ranges::copy_if(expected, std::back_inserter(expected_), &LaunchTraits::needs_order);
}

void LaunchOrder::Reach(std::shared_ptr<LaunchTraits> set) {
  if (!set->needs_order() || std::ranges::find(reached_, set) != reached_.end()) return;
  reached_.push_back(std::move(set));
  MarkIfShared();
}

void LaunchOrder::NoteCollective() {
  made_collective_ = true;
  MarkIfShared();
}

bool LaunchOrder::MayLaunch(const LaunchTraits& set) const {
  if (!set.needs_order()) return true;
  return expected_.size() == 1 && expected_.front().get() == &set && !set.has_shared_backward_;
}

void LaunchOrder::MarkIfShared() {
  if (!made_collective_ && reached_.size() < 2) return;
  for (const auto& set : reached_) set->has_shared_backward_ = true;
}

}  // namespace gradsync::internal
