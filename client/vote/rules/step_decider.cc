#include "client/vote/rules/step_decider.h"

#include <algorithm>
#include <bit>
#include <map>
#include <utility>

#include "client/vote/rules/claims.h"
#include "common/as_span.h"
#include "common/bitmap.h"
#include "common/tensors.h"

namespace gradsync::internal {
namespace {

// The parameters whose gradient is sparse on some member, even one that skipped.
std::string SparseBitmap(const v1::SetTally& tally) {
  std::string sparse;
  for (const v1::MemberRows& rows : tally.rows()) SetBit(sparse, rows.gradient().parameter());
  return sparse;
}

// Adds to `verdict` the used parameters that can be gathered as sparse rows, and returns their
// bitmap. That needs every contributed gradient to be sparse, with the same number of sparse
// dimensions.
std::string AddSparseExchanges(const v1::SetTally& tally, std::uint32_t group_size,
                               v1::SetVerdict& verdict) {
  std::string gathered = Without(InBoth(SparseBitmap(tally), tally.used()), tally.dense());
  std::map<std::uint32_t, v1::SparseExchange> exchanges;
  for (const v1::MemberRows& rows : tally.rows()) {
    const v1::SparseGradient& sparse = rows.gradient();
    v1::SparseExchange& exchange = exchanges[sparse.parameter()];
    if (exchange.rows().empty()) {
      exchange.set_parameter(sparse.parameter());
      exchange.set_sparse_dims(sparse.sparse_dims());
      exchange.mutable_rows()->Resize(static_cast<int>(group_size), 0);
    }
    if (exchange.sparse_dims() != sparse.sparse_dims()) ClearBit(gathered, sparse.parameter());
    exchange.set_rows(static_cast<int>(rows.member()), sparse.rows());
  }
  for (auto& [index, exchange] : exchanges) {
    if (TestBit(gathered, index)) *verdict.add_sparse() = std::move(exchange);
  }
  return gathered;
}

// Adds to `verdict` the buckets that members must still send. Those are the buckets with a
// parameter that is to be reduced, and that is deferred, or was late or sparse on some member.
void AddUnsentBuckets(const v1::SetTally& tally, const std::string& gathered, const v1::Plan& plan,
                      v1::SetVerdict& verdict) {
  const std::string reduced = Without(tally.used(), gathered);
  std::string stale = SparseBitmap(tally);
  AddBits(stale, tally.late());
  for (int position = 0; position < plan.buckets_size(); ++position) {
    const v1::Bucket& bucket = plan.buckets(position);
    const bool deferred = bucket.launch() == v1::LAUNCH_DEFERRED;
    if (std::ranges::any_of(bucket.parameters(), [&](std::uint32_t index) {
          return TestBit(reduced, index) && (deferred || TestBit(stale, index));
        })) {
      verdict.add_buckets(position);
    }
  }
}

StepSummary SummaryOf(const v1::SetTally& tally) {
  return {.used_by_any = tally.used_by_any(),
          .used_by_all = tally.used_by_all(),
          .frozen_on_all = tally.frozen_on_all(),
          .changed = tally.changed(),
          .repeated = tally.repeated(),
          .sparse = tally.sparse(),
          .arrival_sums = AsSpan(tally.arrival_sums()),
          .arrival_counts = AsSpan(tally.arrival_counts())};
}

}  // namespace

StepDecider::StepDecider(std::uint32_t id, const v1::Register& registration,
                         std::uint32_t group_size)
    : id_(id),
      group_size_(group_size),
      bucket_bytes_(registration.bucket_bytes()),
      parameters_(registration.parameters()),
      buffers_hash_(HashOf(registration.buffers())),
      differentiable_(DifferentiableBitmap(parameters_)),
      planner_(parameters_, bucket_bytes_, /*first_version=*/1) {
  if (registration.has_planner()) planner_.Restore(registration.planner(), parameters_);
}

v1::Registered StepDecider::Registered() const {
  v1::Registered registered;
  registered.set_set(id_);
  *registered.mutable_parameters() = parameters_;
  *registered.mutable_plan() = planner_.plan();
  return registered;
}

bool StepDecider::DeclarationsAgree(const v1::SetTally& tally, const v1::Ballot& ballot) const {
  const auto is_unanimous = [&](std::uint32_t count) { return count == 0 || count == group_size_; };
  return (is_unanimous(tally.new_parameters()) ||
          FindClaim(ballot, SubjectOf(Topic::kParameters, id_)) == HashOf(parameters_)) &&
         (is_unanimous(tally.new_buffers()) ||
          FindClaim(ballot, SubjectOf(Topic::kBuffers, id_)) == buffers_hash_);
}

bool StepDecider::HasLostGradients(const v1::SetTally& tally) const {
  if (!parameters_.averaging().in_place() || tally.new_parameters() > 0) return false;
  // A sparse gradient was not in its bucket, so a launched bucket had the wrong values.
  const std::string sparse = SparseBitmap(tally);
  std::string stale = tally.stale();
  if (AnyBit(sparse)) AddBits(stale, InBoth(LaunchedBitmap(planner_.plan()), sparse));
  return AnyBit(InBoth(stale, Without(tally.used(), Without(sparse, tally.dense()))));
}

bool StepDecider::HasMissingGradients(const v1::SetTally& tally) const {
  return tally.has_first_active() && !IsSubset(differentiable_, tally.present_on_all());
}

v1::SetVerdict StepDecider::Decide(const v1::SetTally& tally, const v1::SetReport* first,
                                   std::uint32_t divisor) {
  v1::SetVerdict verdict;
  Redeclare(tally, first, verdict);
  verdict.set_set(id_);
  verdict.set_step(steps_++);
  verdict.set_used(tally.used());
  verdict.set_divisor(divisor);
  verdict.set_buffer_root(tally.has_first_active() ? tally.first_active() : tally.first_reporter());
  const std::string gathered = AddSparseExchanges(tally, group_size_, verdict);
  const bool hooked = !parameters_.averaging().hook().empty();
  if (hooked) {
    verdict.set_late(InBoth(tally.late(), tally.used()));
  } else {
    AddUnsentBuckets(tally, gathered, planner_.plan(), verdict);
  }
  if (parameters_.averaging().in_place()) *verdict.mutable_keepers() = tally.keepers();
  *verdict.mutable_progress() = tally.progress();

  // Gradients that bypassed the wrapper may have made the replicas differ, so ask for fingerprints.
  // Ask only at the 1st, 2nd, 4th... such step, because a script that averages those gradients
  // itself is healthy.
  if (tally.applied_bypassed()) {
    verdict.set_wants_fingerprint(std::has_single_bit(++steps_after_bypass_));
  }

  // Keep the first plan, which defers every bucket, if there is a communication hook or if all
  // members share memory. Neither case launches the plan's buckets during backward.
  if (hooked || tally.shares_memory()) return verdict;
  if (tally.has_first_active() && planner_.Observe(SummaryOf(tally))) {
    *verdict.mutable_next_plan() = planner_.plan();
  }
  verdict.set_wants_arrival_order(planner_.wants_arrival_order());
  return verdict;
}

void StepDecider::Redeclare(const v1::SetTally& tally, const v1::SetReport* first,
                            v1::SetVerdict& verdict) {
  if (first != nullptr && first->has_buffers()) buffers_hash_ = HashOf(first->buffers());
  // A single member's declaration is enough to start a new plan. A change of memory layout may be
  // seen by that member alone, and it makes the buckets that the member has launched useless.
  if (tally.new_parameters() == 0) return;
  if (first != nullptr && first->has_parameters()) {
    parameters_ = first->parameters();
    differentiable_ = DifferentiableBitmap(parameters_);
  }
  planner_ = Planner(parameters_, bucket_bytes_, planner_.plan().version() + 1);
  *verdict.mutable_redeclared() = Registered();
}

}  // namespace gradsync::internal
