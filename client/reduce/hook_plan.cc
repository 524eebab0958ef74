#include "client/reduce/hook_plan.h"

#include <algorithm>
#include <cstddef>
#include <functional>

#include "common/bitmap.h"
#include "common/bucket_filling.h"

namespace gradsync::internal {
namespace {

// The index of the parameter in `specs` that has the name, shape and dtype of `wanted`.
std::optional<std::uint32_t> FindSpec(const Specs& specs, const v1::TensorSpec& wanted) {
  const auto found = std::ranges::lower_bound(specs, wanted.name(), {}, &v1::TensorSpec::name);
  if (found == specs.end() || !SameSpec(*found, wanted)) return std::nullopt;
  return found - specs.begin();
}

}  // namespace

std::optional<std::string> HookPlan::FirstRemoved(const Specs& specs) const {
  for (const v1::Bucket& bucket : plan_.buckets()) {
    for (const std::uint32_t index : bucket.parameters()) {
      const v1::TensorSpec& spec = specs_[static_cast<int>(index)];
      if (!FindSpec(specs, spec)) return spec.name();
    }
  }
  return std::nullopt;
}

void HookPlan::Redeclare(const Specs& specs) {
  v1::Plan kept;
  for (const v1::Bucket& bucket : plan_.buckets()) {
    v1::Bucket renumbered;
    for (const std::uint32_t index : bucket.parameters()) {
      if (const auto found = FindSpec(specs, specs_[static_cast<int>(index)])) {
        renumbered.add_parameters(*found);
      }
    }
    if (!renumbered.parameters().empty()) *kept.add_buckets() = std::move(renumbered);
  }
  specs_ = specs;
  plan_.Clear();
  covered_.clear();
  Append(kept);
}

bool HookPlan::Covers(std::string_view used) const { return IsSubset(used, covered_); }

v1::Plan HookPlan::Propose(std::string used, const ParameterOrders& orders) const {
  std::vector<std::uint32_t> candidates = orders.defined;
  if (!sizing_.by_definition) {
    // Backward usually reaches the parameters in the reverse of the order of their definition.
    candidates = orders.arrived;
    candidates.insert(candidates.end(), orders.defined.rbegin(), orders.defined.rend());
  }
  ForEachBit(used, [&](std::size_t index) { candidates.push_back(index); });

  std::string wanted = std::move(used);
  if (sizing_.by_definition) {
    // In this mode DDP gives a bucket to every trainable parameter, whether it is used or not.
    for (const std::uint32_t index : orders.dense) SetBit(wanted, index);
  }
  RemoveBits(wanted, covered_);

  std::vector<BucketItem> items;
  std::vector<std::size_t> position_of(specs_.size());
  for (const std::uint32_t index : candidates) {
    if (!TestBit(wanted, index)) continue;
    ClearBit(wanted, index);
    const v1::TensorSpec& spec = specs_[static_cast<int>(index)];
    const std::uint64_t bytes = ElementCount(SizesOf(spec.shape())) * SizeOf(DTypeOf(spec));
    position_of[index] = items.size();
    items.push_back({index, spec.dtype(), bytes});
  }
  auto buckets = FillBuckets(items, [this](ClosedBuckets closed) {
    return sizing_.limits[std::min(closed.of_dtype, sizing_.limits.size() - 1)];
  });
  if (sizing_.by_definition) {
    std::ranges::sort(buckets, std::greater(),
                      [&](const auto& bucket) { return position_of[bucket.front()]; });
  }

  v1::Plan proposal;
  for (const auto& bucket : buckets) {
    proposal.add_buckets()->mutable_parameters()->Add(bucket.begin(), bucket.end());
  }
  return proposal;
}

void HookPlan::Append(const v1::Plan& proposal) {
  for (const v1::Bucket& proposed : proposal.buckets()) {
    v1::Bucket& bucket = *plan_.add_buckets() = proposed;
    bucket.set_launch(v1::LAUNCH_EAGER);
    for (const std::uint32_t index : bucket.parameters()) SetBit(covered_, index);
  }
}

}  // namespace gradsync::internal
