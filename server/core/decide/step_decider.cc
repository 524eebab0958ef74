#include "server/core/decide/step_decider.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <map>
#include <utility>

#include "common/as_span.h"
#include "common/bitmap.h"
#include "server/core/base/tensors.h"
#include "server/core/decide/step_summary.h"

namespace gradsync::server {
namespace {

bool IsPresent(const v1::SetReport* report) { return report != nullptr; }

bool IsActive(const v1::SetReport* report) { return report != nullptr && !report->skipped(); }

StepSummary Summarise(Reports reports) {
  StepSummary step;
  for (const v1::SetReport* report : reports) {
    if (!IsActive(report)) continue;
    if (step.active_members++ == 0) {
      step.used_by_all = report->used();
      step.frozen_on_all = report->frozen();
    }
    AddBits(step.used_by_any, report->used());
    KeepBits(step.used_by_all, report->used());
    KeepBits(step.frozen_on_all, report->frozen());
    if (!report->late().empty()) {
      std::string changed = report->late();
      RemoveBits(changed, report->withheld());
      AddBits(step.late, changed);
      AddBits(step.withheld, report->withheld());
    }
    AddBits(step.repeated, report->repeated());
    for (const v1::SparseGradient& sparse : report->sparse()) {
      SetBit(step.sparse, sparse.parameter());
    }
    if (!report->arrival_order().empty()) {
      step.arrival_orders.push_back(AsSpan(report->arrival_order()));
    }
  }
  return step;
}

// Bitmaps of parameters, merged over every member that sent a report. Unlike a StepSummary, they
// include members that skip the step: such a member still has leftover gradients to be overwritten,
// and may have launched buckets before it skipped.
struct MergedBitmaps {
  std::string used;
  std::string sparse;
  std::string late;
};

MergedBitmaps MergeBitmaps(Reports reports, const StepSummary& active) {
  MergedBitmaps merged = {.used = active.used_by_any, .sparse = active.sparse, .late = active.late};
  AddBits(merged.late, active.withheld);
  if (active.active_members == reports.size()) return merged;
  for (const v1::SetReport* report : reports) {
    if (report == nullptr || !report->skipped()) continue;
    AddBits(merged.used, report->used());
    AddBits(merged.late, report->late());
    for (const v1::SparseGradient& sparse : report->sparse()) {
      SetBit(merged.sparse, sparse.parameter());
    }
  }
  return merged;
}

// Adds to `verdict` the used parameters that can be gathered as sparse rows, and returns their
// bitmap. That needs every contributed gradient to be sparse, with the same number of sparse
// dimensions.
std::string AddSparseExchanges(Reports reports, const MergedBitmaps& merged,
                               v1::SetVerdict& verdict) {
  if (merged.sparse.empty()) return "";
  std::string gathered = merged.sparse;
  KeepBits(gathered, merged.used);
  std::string unlike;
  std::map<std::uint32_t, v1::SparseExchange> exchanges;
  for (std::size_t member = 0; member < reports.size(); ++member) {
    if (reports[member] == nullptr) continue;
    RemoveBits(gathered, reports[member]->dense());
    for (const v1::SparseGradient& sparse : reports[member]->sparse()) {
      v1::SparseExchange& exchange = exchanges[sparse.parameter()];
      if (exchange.rows().empty()) {
        exchange.set_parameter(sparse.parameter());
        exchange.set_sparse_dims(sparse.sparse_dims());
        exchange.mutable_rows()->Resize(static_cast<int>(reports.size()), 0);
      }
      if (exchange.sparse_dims() != sparse.sparse_dims()) SetBit(unlike, sparse.parameter());
      exchange.set_rows(static_cast<int>(member), sparse.rows());
    }
  }
  RemoveBits(gathered, unlike);
  for (auto& [index, exchange] : exchanges) {
    if (TestBit(gathered, index)) *verdict.add_sparse() = std::move(exchange);
  }
  return gathered;
}

// Adds to `verdict` the buckets that members must still send. Those are the buckets with a
// parameter that is to be reduced, and that is deferred, or was late or sparse on some member.
void AddUnsentBuckets(const MergedBitmaps& merged, const std::string& gathered,
                      const v1::Plan& plan, v1::SetVerdict& verdict) {
  std::string reduced = merged.used;
  RemoveBits(reduced, gathered);
  std::string stale = merged.sparse;
  AddBits(stale, merged.late);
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

// The parameters that every member sends in a step: all of those in eager and held buckets, and the
// deferred parameters that are used and not gathered.
std::string SentBitmap(const v1::Plan& plan, std::string used, const std::string& gathered) {
  RemoveBits(used, gathered);
  for (const v1::Bucket& bucket : plan.buckets()) {
    if (bucket.launch() == v1::LAUNCH_DEFERRED) break;
    for (const std::uint32_t index : bucket.parameters()) SetBit(used, index);
  }
  return used;
}

void AddKeepers(Reports reports, v1::SetVerdict& verdict) {
  if (reports.front() == nullptr) return;
  ForEachBit(reports.front()->withheld(), [&](std::size_t index) {
    const auto keeper = std::ranges::find_if(reports, [&](const v1::SetReport* report) {
      return report == nullptr || !TestBit(report->withheld(), index);
    });
    if (keeper != reports.end()) (*verdict.mutable_keepers())[index] = keeper - reports.begin();
  });
}

void MergeProgress(Reports reports, v1::SetVerdict& verdict) {
  auto& highest = *verdict.mutable_progress();
  for (const v1::SetReport* report : reports) {
    if (!IsActive(report)) continue;
    if (report->progress_size() > highest.size()) highest.Resize(report->progress_size(), 0);
    for (int i = 0; i < report->progress_size(); ++i) {
      highest[i] = std::max(highest[i], report->progress(i));
    }
  }
}

// The member whose buffers the others take: the lowest that is active, or else the lowest that
// skipped.
std::uint32_t BufferRoot(Reports reports) {
  auto root = std::ranges::find_if(reports, IsActive);
  if (root == reports.end()) root = std::ranges::find_if(reports, IsPresent);
  return root - reports.begin();
}

}  // namespace

const v1::SetReport& FirstReport(Reports reports) {
  return **std::ranges::find_if(reports, IsPresent);
}

StepDecider::StepDecider(std::uint32_t id, const v1::Register& registration)
    : id_(id),
      bucket_bytes_(registration.bucket_bytes()),
      parameters_(registration.parameters()),
      buffers_(registration.buffers()),
      differentiable_(DifferentiableBitmap(parameters_)),
      planner_(parameters_, bucket_bytes_, /*first_version=*/1) {}

v1::Registered StepDecider::Registered() const {
  v1::Registered registered;
  registered.set_set(id_);
  *registered.mutable_parameters() = parameters_;
  *registered.mutable_plan() = plan();
  return registered;
}

void StepDecider::Restore(const v1::ResumedSet& resumed) {
  parameters_ = resumed.declaration().parameters();
  buffers_ = resumed.declaration().buffers();
  differentiable_ = DifferentiableBitmap(parameters_);
  planner_ = Planner(parameters_, bucket_bytes_, resumed.plan());
  steps_ = resumed.steps();
}

SetStepRecord StepDecider::Decide(Reports reports, std::uint32_t divisor) {
  SetStepRecord record{.reports = reports, .summary = Summarise(reports)};
  Redeclare(record);
  const MergedBitmaps merged = MergeBitmaps(reports, record.summary);
  v1::SetVerdict& verdict = record.verdict;
  verdict.set_set(id_);
  verdict.set_step(steps_++);
  verdict.set_used(merged.used);
  verdict.set_divisor(divisor);
  verdict.set_buffer_root(BufferRoot(reports));
  const std::string gathered = AddSparseExchanges(reports, merged, verdict);
  const bool hooked = !parameters_.averaging().hook().empty();
  if (hooked) {
    verdict.set_late(merged.late);
    KeepBits(*verdict.mutable_late(), merged.used);
  } else {
    AddUnsentBuckets(merged, gathered, plan(), verdict);
  }
  if (parameters_.averaging().in_place()) AddKeepers(reports, verdict);
  MergeProgress(reports, verdict);
  record.sent = SentBitmap(plan(), merged.used, gathered);

  // Gradients that bypassed the wrapper may have made the replicas differ, so ask for fingerprints.
  // Ask only at the 1st, 2nd, 4th... such step, because a script that averages those gradients
  // itself is healthy.
  if (std::ranges::any_of(reports, [](const auto* report) {
        return report != nullptr && report->applied_bypassed();
      })) {
    verdict.set_wants_fingerprint(std::has_single_bit(++steps_after_bypass_));
  }

  // Keep the first plan, which defers every bucket, if there is a communication hook or if all
  // members share memory. Neither case launches the plan's buckets during backward.
  const v1::Route& route = FirstReport(reports).route();
  if (hooked || (route.shared_memory() && !route.gloo())) return record;
  if (planner_.Observe(record.summary)) *verdict.mutable_next_plan() = plan();
  verdict.set_wants_arrival_order(planner_.wants_arrival_order());
  return record;
}

void StepDecider::Redeclare(SetStepRecord& record) {
  const v1::SetReport* first = record.reports.front();
  if (first != nullptr && first->has_buffers()) buffers_ = first->buffers();
  // A single member's declaration is enough to start a new plan. A change of memory layout may be
  // seen by that member alone, and it makes the buckets that the member has launched useless.
  if (std::ranges::none_of(record.reports, [](const v1::SetReport* report) {
        return report != nullptr && report->has_parameters();
      })) {
    return;
  }
  if (first != nullptr && first->has_parameters()) {
    record.replaced_parameters = std::exchange(parameters_, first->parameters());
    differentiable_ = DifferentiableBitmap(parameters_);
  }
  planner_ = Planner(parameters_, bucket_bytes_, plan().version() + 1);
  *record.verdict.mutable_redeclared() = Registered();
}

}  // namespace gradsync::server
