// Decides which parameter sets may launch buckets while a backward is still running.
//
// All ranks must launch all NCCL work, and all of a communication hook's collectives, in one order.
// Ranks that use different parameters fill their buckets at different times, so that order is
// certain only while one such parameter set has the backward to itself. Any other waits until the
// backward has ended, when the parameter sets take turns in an order that all ranks share.
#ifndef GRADSYNC_CLIENT_REDUCE_LAUNCH_ORDER_H_
#define GRADSYNC_CLIENT_REDUCE_LAUNCH_ORDER_H_

#include <memory>
#include <span>
#include <vector>

#include "gradsync/tensor.h"

namespace gradsync::internal {

// What the rule knows of one parameter set. It lasts from one backward to the next.
class LaunchTraits {
 public:
  void Declare(Backend backend, bool has_hook) {
    needs_order_ = backend == Backend::kNccl || has_hook;
  }

  // Whether the buckets must be ordered against other communication. Those that travel over
  // gradsync's CPU transports need not be, because each has a channel of its own.
  [[nodiscard]] bool needs_order() const { return needs_order_; }

 private:
  friend class LaunchOrder;

  bool needs_order_ = false;
  // Some backward has also made a collective, or reached another parameter set that needs order.
  // Later ones are expected to do the same, so the parameter set never overlaps a backward again.
  bool has_shared_backward_ = false;
};

// The rule, for one backward. After Reach() or NoteCollective(), the caller must pause the launches
// of each parameter set for which MayLaunch() has turned false.
class LaunchOrder {
 public:
  // `expected` are the parameter sets that this backward may step.
  explicit LaunchOrder(std::span<const std::shared_ptr<LaunchTraits>> expected);

  // Backward has reached this parameter set, perhaps not for the first time.
  void Reach(std::shared_ptr<LaunchTraits> set);

  // The script is about to make a collective inside this backward.
  void NoteCollective();

  [[nodiscard]] bool MayLaunch(const LaunchTraits& set) const;

 private:
  void MarkIfShared();

  // Both lists have only the parameter sets that need order.
  std::vector<std::shared_ptr<LaunchTraits>> expected_;
  std::vector<std::shared_ptr<LaunchTraits>> reached_;
  bool made_collective_ = false;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_LAUNCH_ORDER_H_
