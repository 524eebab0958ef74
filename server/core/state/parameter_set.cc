#include "server/core/state/parameter_set.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <map>
#include <utility>

#include "common/as_span.h"
#include "common/bitmap.h"
#include "common/protocol.h"
#include "common/resumed_set.h"
#include "common/text.h"
#include "server/core/base/tensors.h"
#include "server/core/decide/step_summary.h"
#include "server/core/state/validation.h"

namespace gradsync::server {
namespace {

using Reports = std::span<const v1::SetReport* const>;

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
    AddBits(step.late, report->late());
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

// Bitmaps over every member that reported. One that skips the step still holds what it had used,
// and may have launched buckets first.
struct MergedBitmaps {
  std::string used;
  std::string sparse;
  std::string late;
};

MergedBitmaps MergeBitmaps(Reports reports, const StepSummary& active) {
  MergedBitmaps merged = {.used = active.used_by_any, .sparse = active.sparse, .late = active.late};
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

// Adds to `verdict` the used parameters that can be gathered as rows, and returns their bitmap.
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

// The parameters that every member sends in a step, with zeros if it has no gradient.
std::string SentBitmap(const v1::Plan& plan, std::string used, const std::string& gathered) {
  RemoveBits(used, gathered);
  for (const v1::Bucket& bucket : plan.buckets()) {
    if (bucket.launch() == v1::LAUNCH_DEFERRED) break;
    for (const std::uint32_t index : bucket.parameters()) SetBit(used, index);
  }
  return used;
}

std::uint32_t BufferRoot(Reports reports) {
  auto root = std::ranges::find_if(reports, IsActive);
  if (root == reports.end()) {
    root = std::ranges::find_if(reports, [](const auto* report) { return report != nullptr; });
  }
  return root - reports.begin();
}

}  // namespace

std::string DifferentiableBitmap(const v1::Parameters& parameters) {
  std::string bitmap;
  for (int index = 0; index < parameters.specs_size(); ++index) {
    if (IsDifferentiable(ToDType(parameters.specs(index).dtype()))) SetBit(bitmap, index);
  }
  return bitmap;
}

ParameterSet::ParameterSet(std::uint32_t id, const v1::Register& registration,
                           std::uint32_t group_size)
    : id_(id),
      name_(registration.name()),
      bucket_bytes_(registration.bucket_bytes()),
      parameters_(registration.parameters()),
      buffers_(registration.buffers()),
      differentiable_(DifferentiableBitmap(parameters_)),
      planner_(parameters_, bucket_bytes_, /*first_version=*/1),
      missing_(parameters_.specs_size(), group_size),
      released_(group_size) {}

v1::Registered ParameterSet::Registered() const {
  v1::Registered registered;
  registered.set_set(id_);
  *registered.mutable_parameters() = parameters_;
  *registered.mutable_plan() = plan();
  return registered;
}

v1::ResumedSet ParameterSet::AsResumed() const {
  v1::Register registration;
  *registration.mutable_buffers() = buffers_;
  v1::ResumedSet resumed = NewResumedSet(registration, Registered());
  resumed.set_steps(steps_);
  resumed.set_followed(followed_);
  return resumed;
}

void ParameterSet::Restore(const v1::ResumedSet& resumed) {
  parameters_ = resumed.declaration().parameters();
  buffers_ = resumed.declaration().buffers();
  differentiable_ = DifferentiableBitmap(parameters_);
  planner_ = Planner(parameters_, bucket_bytes_, resumed.plan());
  missing_ = MissingGradients(parameters_.specs_size(), released_.size());
  drift_ = {};
  steps_ = resumed.steps();
  followed_ = resumed.followed();
}

v1::SetVerdict ParameterSet::Decide(Reports reports, std::uint32_t divisor) {
  v1::SetVerdict verdict;
  bucket_times_.Close(plan().version());
  if (Redeclare(reports)) *verdict.mutable_redeclared() = Registered();
  const StepSummary step = Summarise(reports);
  const MergedBitmaps merged = MergeBitmaps(reports, step);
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

  // Less and less often, because a script that averages such gradients itself is healthy.
  if (std::ranges::any_of(reports, [](const auto* report) {
        return report != nullptr && report->applied_bypassed();
      })) {
    verdict.set_wants_fingerprint(std::has_single_bit(++steps_after_bypass_));
  }
  followed_ |= std::ranges::count(reports, nullptr) > 0;
  newly_missing_ |= missing_.Record({.number = verdict.step(),
                                     .reports = reports,
                                     .differentiable = differentiable_,
                                     .used = step.used_by_any,
                                     .used_by_all = step.used_by_all,
                                     .frozen_on_all = step.frozen_on_all,
                                     .sent = SentBitmap(plan(), merged.used, gathered)});
  const auto reporter =
      std::ranges::find_if(reports, [](const auto* report) { return report != nullptr; });
  route_ = (*reporter)->route();
  route_.set_obstacle(Clip(route_.obstacle(), kMaxTextBytes));
  if (hooked || (route_.shared_memory() && !route_.gloo())) return verdict;
  if (planner_.Observe(step)) *verdict.mutable_next_plan() = plan();
  verdict.set_wants_arrival_order(planner_.wants_arrival_order());
  return verdict;
}

bool ParameterSet::Redeclare(Reports reports) {
  const v1::SetReport* first = reports.front();
  if (first != nullptr && first->has_buffers()) buffers_ = first->buffers();
  // Even a change that only one member sees, of its layout, voids what that member has launched.
  if (std::ranges::none_of(reports, [](const v1::SetReport* report) {
        return report != nullptr && report->has_parameters();
      })) {
    return false;
  }
  if (first != nullptr && first->has_parameters()) {
    missing_.Redeclare(parameters_, first->parameters());
    parameters_ = first->parameters();
    differentiable_ = DifferentiableBitmap(parameters_);
  }
  planner_ = Planner(parameters_, bucket_bytes_, plan().version() + 1);
  drift_ = {};
  return true;
}

void ParameterSet::Release(std::uint32_t member) {
  released_[member] = true;
  ++release_count_;
}

v1::SetStatus ParameterSet::Status(const std::string& group,
                                   std::span<const std::uint32_t> ranks) const {
  v1::SetStatus status;
  status.set_name(name_);
  status.set_id(id_);
  status.set_group(group);
  status.mutable_ranks()->Add(ranks.begin(), ranks.end());
  status.set_released(released_by_all());
  status.set_steps(steps_);
  status.set_parameter_count(parameters_.specs_size());
  status.set_backend(parameters_.backend());
  *status.mutable_route() = route_;
  *status.mutable_averaging() = parameters_.averaging();
  status.set_plan_version(plan().version());
  for (const v1::Bucket& bucket : plan().buckets()) {
    v1::BucketStatus& described = *status.add_buckets();
    described.set_launch(bucket.launch());
    for (const std::uint32_t index : bucket.parameters()) {
      const v1::TensorSpec& spec = parameters_.specs(static_cast<int>(index));
      described.set_dtype(spec.dtype());
      described.set_bytes(described.bytes() + ByteSize(spec));
      described.add_parameters(spec.name());
    }
    status.set_bytes(status.bytes() + described.bytes());
  }
  bucket_times_.Describe(status);
  missing_.Describe(parameters_, ranks, status);
  return status;
}

}  // namespace gradsync::server
