// The plan of a parameter set that has a communication hook: the buckets that DDP would give it.
//
// The vote's plans do not suit a hook. They change as usage does, whereas a hook such as
// PowerSGD keeps state by bucket index. So a hook's plan only grows at its end, and outlives a
// change of the model.
#ifndef GRADSYNC_CLIENT_REDUCE_HOOK_PLAN_H_
#define GRADSYNC_CLIENT_REDUCE_HOOK_PLAN_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "client/reduce/tensors.h"
#include "gradsync/v1/model.pb.h"

namespace gradsync::internal {

// DDP's arguments that shape its buckets.
struct HookSizing {
  // The bytes at which a dtype's first, second and later buckets close. The last entry is for all
  // the rest. Not empty.
  std::vector<std::uint64_t> limits;
  // Use the order in which the module defines its parameters, as DDP does under
  // `find_unused_parameters`. Otherwise use the order in which their gradients arrived.
  bool by_definition = false;
};

// What the framework knows of the parameters. All lists hold indices.
struct ParameterOrders {
  std::vector<std::uint32_t> arrived;  // As this backward produced their gradients.
  std::vector<std::uint32_t> defined;  // As the module defines them.
  std::vector<std::uint32_t> dense;    // Those that are neither frozen nor sparse, in any order.
};

class HookPlan {
 public:
  explicit HookPlan(HookSizing sizing) : sizing_(std::move(sizing)) {}

  // All the buckets are eager. A parameter that no rank has used may be in none.
  [[nodiscard]] const v1::Plan& plan() const { return plan_; }

  // The name of a parameter that has a bucket, but that `specs` lacks or gives another shape or
  // dtype.
  [[nodiscard]] std::optional<std::string> FirstRemoved(const Specs& specs) const;

  // Makes the plan refer to a new declaration. Removed parameters drop out of their buckets, and a
  // bucket that is then empty drops out of the plan.
  void Redeclare(const Specs& specs);

  // Whether every parameter in the bitmap `used` has a bucket.
  [[nodiscard]] bool Covers(std::string_view used) const;

  // New buckets for the parameters in the bitmap `used` that have none. Ranks can see different
  // orders of arrival, so one rank proposes and all Append() its proposal.
  [[nodiscard]] v1::Plan Propose(std::string used, const ParameterOrders& orders) const;
  void Append(const v1::Plan& proposal);

 private:
  HookSizing sizing_;
  Specs specs_;
  v1::Plan plan_;
  std::string covered_;  // Bitmap of the parameters that have a bucket.
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_HOOK_PLAN_H_
