// Makes and revises the plan of one declaration of a parameter set.
#ifndef GRADSYNC_SERVER_CORE_DECIDE_PLANNER_H_
#define GRADSYNC_SERVER_CORE_DECIDE_PLANNER_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "gradsync/v1/model.pb.h"
#include "server/core/decide/step_summary.h"
#include "server/core/decide/usage.h"

namespace gradsync::server {

inline constexpr std::uint64_t kDefaultBucketBytes = 25U << 20U;

// Deterministic: the same summaries give the same plans.
class Planner {
 public:
  // Starts with a plan, numbered `first_version`, that defers everything. A `bucket_bytes` of zero
  // picks the default.
  Planner(const v1::Parameters& parameters, std::uint64_t bucket_bytes,
          std::uint64_t first_version);

  // Carries on from another planner's valid `plan`, as if the steps so far had borne it out.
  Planner(const v1::Parameters& parameters, std::uint64_t bucket_bytes, const v1::Plan& plan);

  const v1::Plan& plan() const { return plan_; }

  // Learns from a step. Returns whether plan() has changed.
  bool Observe(const StepSummary& step);

  // Whether a parameter in use still lacks its place in the order of arrival.
  bool wants_arrival_order() const { return wants_arrival_order_; }

 private:
  struct Parameter {
    Tier WantedTier() const;

    v1::DataType dtype;
    std::uint64_t bytes;
    Usage usage;
    Tier planned = Tier::kDeferred;
    std::optional<double> arrival;  // From 0, first in backward, to 1.
    int requests = 0;               // For an order of arrival, on its behalf and in vain.
  };

  void MergeArrivalOrders(const StepSummary& step);
  bool MayRevise() const;
  bool Revise();
  v1::Plan Build(std::uint64_t version) const;
  // Appends the buckets of `tier` to `plan`.
  void AddBuckets(Tier tier, v1::Plan& plan) const;
  // Moves the end of the last bucket to a small bucket of its own.
  void SplitTail(std::vector<std::vector<std::uint32_t>>& buckets) const;

  std::vector<Parameter> parameters_;
  std::uint64_t bucket_bytes_;
  std::uint64_t early_bucket_bytes_;  // Of those that leave before the verdict.
  v1::Plan plan_;
  bool wants_arrival_order_ = true;
  std::uint64_t steps_since_revision_ = 0;
  std::uint64_t patience_ = 0;  // Steps that a revision must wait for, unless it is urgent.
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DECIDE_PLANNER_H_
