#include "client/vote/rules/planner.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "common/bitmap.h"
#include "common/bucket_filling.h"
#include "common/tensors.h"
#include "common/validation.h"

namespace gradsync::internal {
namespace {

// The first bucket is small so that transfers start early. The last is small because it cannot
// overlap backward at all.
constexpr std::uint64_t kFirstBucketBytes = 1U << 20U;
constexpr std::uint64_t kLastBucketBytes = 2U << 20U;
// Buckets are small on the CPU, because a transfer over Gloo costs little to start, and the network
// is idle while a bucket fills.
constexpr std::uint64_t kEarlyBucketBytesOnCpu = 2U << 20U;

constexpr std::uint64_t kLeastPatience = 2;
constexpr std::uint64_t kMostPatience = 256;

// The planner stops asking for a parameter's position after this many tries. A gradient that only
// ever arrives under no_sync is in no step's order.
constexpr int kMaxOrderRequests = 8;

v1::Launch LaunchOf(Tier tier) {
  if (tier == Tier::kDeferred) return v1::LAUNCH_DEFERRED;
  return tier == Tier::kHeld ? v1::LAUNCH_HELD : v1::LAUNCH_EAGER;
}

bool SameBucket(const v1::Bucket& a, const v1::Bucket& b) {
  return a.launch() == b.launch() && std::ranges::equal(a.parameters(), b.parameters());
}

}  // namespace

Tier Planner::Parameter::WantedTier() const {
  const Tier tier = usage.tier();
  return tier == Tier::kCommon && !arrival ? Tier::kOccasional : tier;
}

Planner::Planner(const v1::Parameters& parameters, std::uint64_t bucket_bytes,
                 std::uint64_t first_version)
    : bucket_bytes_(bucket_bytes == 0 ? kDefaultBucketBytes : bucket_bytes),
      early_bucket_bytes_(bucket_bytes == 0 && parameters.backend() == v1::BACKEND_CPU
                              ? kEarlyBucketBytesOnCpu
                              : bucket_bytes_) {
  parameters_.reserve(parameters.specs_size());
  for (const v1::TensorSpec& spec : parameters.specs()) {
    parameters_.push_back({.dtype = spec.dtype(), .bytes = ByteSize(spec)});
  }
  plan_ = Build(first_version);
}

bool Planner::Observe(const StepSummary& step) {
  // A rank reports the order of its first step unasked, even if the planner has been restored.
  if (wants_arrival_order_) MergeArrivalOrders(step);
  bool outdated = false;
  bool urgent = false;
  wants_arrival_order_ = false;
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    Parameter& parameter = parameters_[index];
    const Usage::Sample sample{.used_by_any = TestBit(step.used_by_any, index),
                               .used_by_all = TestBit(step.used_by_all, index),
                               .frozen = TestBit(step.frozen_on_all, index),
                               .late = TestBit(step.changed, index),
                               .repeated = TestBit(step.repeated, index),
                               .sparse = TestBit(step.sparse, index)};
    const bool pressing = parameter.usage.Observe(sample);
    if (parameter.WantedTier() != parameter.planned) {
      outdated = true;
      urgent |= pressing;
    }
    if (sample.frozen) parameter.requests = 0;
    const bool in_use = (sample.used_by_any && !sample.sparse) ||  //
                        parameter.usage.tier() != Tier::kDeferred;
    if (in_use && !parameter.arrival && parameter.requests < kMaxOrderRequests) {
      ++parameter.requests;
      wants_arrival_order_ = true;
    }
  }
  ++steps_since_revision_;
  return outdated && (urgent || MayRevise()) && Revise();
}

v1::PlannerState Planner::Save() const {
  v1::PlannerState state;
  for (const Parameter& parameter : parameters_) {
    v1::PlannerState::Parameter& saved = *state.add_parameters();
    saved.set_planned(static_cast<std::uint32_t>(parameter.planned));
    if (parameter.arrival) saved.set_arrival(*parameter.arrival);
    saved.set_requests(parameter.requests);
    parameter.usage.Save(saved);
  }
  *state.mutable_plan() = plan_;
  state.set_wants_arrival_order(wants_arrival_order_);
  state.set_steps_since_revision(steps_since_revision_);
  state.set_patience(patience_);
  return state;
}

void Planner::Restore(const v1::PlannerState& state, const v1::Parameters& parameters) {
  const auto has_one_dtype = [&](const v1::Bucket& bucket) {
    return std::ranges::all_of(bucket.parameters(), [&](std::uint32_t index) {
      return parameters_[index].dtype == parameters_[bucket.parameters(0)].dtype;
    });
  };
  if (state.parameters_size() != parameters.specs_size() ||
      !ValidatePlan(state.plan(), parameters.specs()).ok() ||
      !std::ranges::all_of(state.plan().buckets(), has_one_dtype)) {
    return;
  }
  for (int index = 0; index < state.parameters_size(); ++index) {
    const v1::PlannerState::Parameter& saved = state.parameters(index);
    Parameter& parameter = parameters_[index];
    parameter.planned = TierNumbered(saved.planned());
    if (saved.has_arrival() && saved.arrival() >= 0) parameter.arrival = saved.arrival();
    parameter.requests =
        static_cast<int>(std::min<std::uint32_t>(saved.requests(), kMaxOrderRequests));
    parameter.usage.Restore(saved);
  }
  *plan_.mutable_buckets() = state.plan().buckets();
  wants_arrival_order_ = state.wants_arrival_order();
  steps_since_revision_ = state.steps_since_revision();
  patience_ = state.patience();
}

void Planner::MergeArrivalOrders(const StepSummary& step) {
  const std::size_t known =
      std::min({parameters_.size(), step.arrival_sums.size(), step.arrival_counts.size()});
  for (std::size_t index = 0; index < known; ++index) {
    if (step.arrival_counts[index] == 0) continue;
    parameters_[index].arrival = step.arrival_sums[index] / step.arrival_counts[index];
  }
}

bool Planner::MayRevise() const { return steps_since_revision_ >= patience_; }

bool Planner::Revise() {
  for (Parameter& parameter : parameters_) {
    const Tier tier = parameter.WantedTier();
    if (parameter.planned == Tier::kDeferred && tier != Tier::kDeferred) parameter.requests = 0;
    parameter.planned = tier;
  }
  v1::Plan revised = Build(plan_.version() + 1);
  if (std::ranges::equal(revised.buckets(), plan_.buckets(), SameBucket)) return false;
  plan_ = std::move(revised);
  // Each new plan makes the ranks allocate, so the wait doubles while revisions keep coming.
  const bool settled = steps_since_revision_ > 4 * std::max(patience_, kLeastPatience * 4);
  patience_ = settled ? kLeastPatience : std::clamp(patience_ * 2, kLeastPatience, kMostPatience);
  steps_since_revision_ = 0;
  return true;
}

v1::Plan Planner::Build(std::uint64_t version) const {
  v1::Plan plan;
  plan.set_version(version);
  for (const Tier tier : {Tier::kCommon, Tier::kOccasional, Tier::kHeld, Tier::kDeferred}) {
    AddBuckets(tier, plan);
  }
  return plan;
}

void Planner::AddBuckets(Tier tier, v1::Plan& plan) const {
  // Deferred buckets are launched only after the verdict, so the order of arrival does not matter.
  const auto sort_key = [&](std::uint32_t index) {
    return std::pair(tier == Tier::kDeferred ? 0 : parameters_[index].arrival.value_or(1), index);
  };
  std::vector<std::uint32_t> order;
  for (std::uint32_t index = 0; index < parameters_.size(); ++index) {
    if (parameters_[index].planned == tier) order.push_back(index);
  }
  std::ranges::sort(order, {}, sort_key);

  std::vector<BucketItem> items;
  items.reserve(order.size());
  for (const std::uint32_t index : order) {
    items.push_back({index, parameters_[index].dtype, parameters_[index].bytes});
  }
  const std::uint64_t limit = tier == Tier::kDeferred ? bucket_bytes_ : early_bucket_bytes_;
  auto buckets = FillBuckets(items, [&](ClosedBuckets closed) {
    const bool is_first = tier == Tier::kCommon && closed.in_all == 0;
    return is_first ? std::min(kFirstBucketBytes, limit) : limit;
  });
  // Buckets are launched in the order in which their last gradients arrive.
  std::ranges::sort(buckets, {}, [&](const auto& bucket) { return sort_key(bucket.back()); });
  if (tier == Tier::kCommon && !buckets.empty()) SplitTail(buckets);

  for (const std::vector<std::uint32_t>& indices : buckets) {
    v1::Bucket& bucket = *plan.add_buckets();
    bucket.set_launch(LaunchOf(tier));
    bucket.set_occasional(tier == Tier::kOccasional);
    bucket.mutable_parameters()->Add(indices.begin(), indices.end());
  }
}

void Planner::SplitTail(std::vector<std::vector<std::uint32_t>>& buckets) const {
  std::vector<std::uint32_t>& last = buckets.back();
  auto cut = last.end() - 1;
  std::uint64_t tail_bytes = parameters_[*cut].bytes;
  while (cut != last.begin() && tail_bytes + parameters_[*(cut - 1)].bytes <= kLastBucketBytes) {
    tail_bytes += parameters_[*--cut].bytes;
  }
  std::uint64_t head_bytes = 0;
  for (auto index = last.begin(); index != cut; ++index) head_bytes += parameters_[*index].bytes;
  if (head_bytes < kLastBucketBytes) return;  // Not worth another collective.
  std::vector<std::uint32_t> tail(cut, last.end());
  last.erase(cut, last.end());
  buckets.push_back(std::move(tail));
}

}  // namespace gradsync::internal
