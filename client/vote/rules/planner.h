// Makes and revises the plan of one declaration of a parameter set.
//
// Each parameter is in the tier that its recent usage calls for (usage.h). Within a tier,
// parameters are grouped into buckets in the order in which their gradients arrive.
#ifndef GRADSYNC_CLIENT_VOTE_RULES_PLANNER_H_
#define GRADSYNC_CLIENT_VOTE_RULES_PLANNER_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/vote/rules/usage.h"
#include "gradsync/v1/model.pb.h"

namespace gradsync::internal {

inline constexpr std::uint64_t kDefaultBucketBytes = 25U << 20U;

// What the *active* members saw in a step: those that neither skipped nor followed it. The strings
// are bitmaps of parameters. `SetTally` in vote.proto describes the fields of the same names.
struct StepSummary {
  std::string used_by_any;
  std::string used_by_all;
  std::string frozen_on_all;
  std::string changed;
  std::string repeated;
  std::string sparse;
  std::span<const double> arrival_sums;
  std::span<const std::uint32_t> arrival_counts;
};

// The planner is deterministic: the same steps give the same plans.
class Planner {
 public:
  // Starts with a plan, numbered `first_version`, that defers everything. A `bucket_bytes` of zero
  // picks the default.
  Planner(const v1::Parameters& parameters, std::uint64_t bucket_bytes,
          std::uint64_t first_version);

  const v1::Plan& plan() const { return plan_; }

  // Learns from a step in which some member was active. Returns whether plan() has changed.
  bool Observe(const StepSummary& step);

  // Whether the ranks should report their order of arrival, because a parameter is in use whose
  // position in that order is not known yet.
  bool wants_arrival_order() const { return wants_arrival_order_; }

  // A planner that restores what another has saved makes the same plans from then on, apart from
  // their versions. Restore() does nothing unless `state` fits the planner's `parameters`.
  v1::PlannerState Save() const;
  void Restore(const v1::PlannerState& state, const v1::Parameters& parameters);

 private:
  struct Parameter {
    Tier WantedTier() const;

    v1::DataType dtype;
    std::uint64_t bytes;
    Usage usage;
    Tier planned = Tier::kDeferred;
    // When the gradient arrives in backward, averaged over the members: 0 is first, and near 1 is
    // last. Absent until a step has shown it.
    std::optional<double> arrival;
    int requests = 0;  // How often an order was asked for that did not include it.
  };

  void MergeArrivalOrders(const StepSummary& step);
  bool MayRevise() const;
  bool Revise();
  v1::Plan Build(std::uint64_t version) const;
  // Appends the buckets of `tier` to `plan`.
  void AddBuckets(Tier tier, v1::Plan& plan) const;
  // Moves the last few gradients of the last bucket to a small bucket of their own, because the
  // last bucket cannot overlap backward.
  void SplitTail(std::vector<std::vector<std::uint32_t>>& buckets) const;

  std::vector<Parameter> parameters_;
  std::uint64_t bucket_bytes_;
  std::uint64_t early_bucket_bytes_;  // The size of eager and held buckets.
  v1::Plan plan_;
  bool wants_arrival_order_ = true;
  std::uint64_t steps_since_revision_ = 0;
  std::uint64_t patience_ = 0;  // Steps that a revision must wait for, unless it is urgent.
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_VOTE_RULES_PLANNER_H_
