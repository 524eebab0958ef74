#include "server/core/state/parameter_set.h"

#include <utility>

#include "common/bitmap.h"
#include "common/tensors.h"
#include "common/text.h"
#include "common/validation.h"
#include "server/core/base/limits.h"
#include "server/core/state/late_gradients.h"

namespace gradsync::server {
namespace {

StepSummary Summarise(Reports reports) {
  StepSummary summary;
  bool is_first = true;
  for (const v1::SetReport* report : reports) {
    if (report == nullptr || report->skipped()) continue;
    if (std::exchange(is_first, false)) {
      summary.used_by_all = report->used();
      summary.frozen_on_all = report->frozen();
    }
    AddBits(summary.used_by_any, report->used());
    KeepBits(summary.used_by_all, report->used());
    KeepBits(summary.frozen_on_all, report->frozen());
  }
  return summary;
}

}  // namespace

ParameterSet::ParameterSet(std::uint32_t id, const v1::Register& registration,
                           std::uint32_t group_size)
    : name_(registration.name()), id_(id), buffers_(registration.buffers()), released_(group_size) {
  Declare(registration.parameters());
}

void ParameterSet::Declare(const v1::Parameters& parameters) {
  parameters_ = parameters;
  differentiable_ = DifferentiableBitmap(parameters_);
  plan_.set_version(plan_.version() + 1);
  plan_.clear_buckets();
  launched_.clear();
  if (parameters_.specs().empty()) return;
  v1::Bucket& all = *plan_.add_buckets();
  all.set_launch(v1::LAUNCH_DEFERRED);
  for (int index = 0; index < parameters_.specs_size(); ++index) all.add_parameters(index);
}

void ParameterSet::AdoptPlan(const v1::Plan& plan) {
  if (plan.version() < plan_.version() || !ValidatePlan(plan, parameters_.specs()).ok()) return;
  plan_ = plan;
  launched_ = LaunchedBitmap(plan_);
}

SetStepRecord ParameterSet::AddStep(Reports reports, bool is_followed) {
  SetStepRecord record{.reports = reports, .summary = Summarise(reports), .step = steps_++};
  record.used = record.summary.used_by_any;
  followed_ |= is_followed;
  bool is_first = true;
  bool has_sparse = false;
  for (const v1::SetReport* report : reports) {
    if (report == nullptr) continue;
    if (std::exchange(is_first, false)) {
      route_ = report->route();
      route_.set_obstacle(Clip(route_.obstacle(), kMaxTextBytes));
      route_.set_process_group(Clip(route_.process_group(), kMaxTextBytes));
      if (report->has_buffers()) buffers_ = report->buffers();
    }
    if (report->has_parameters() && !record.replaced_parameters) {
      record.replaced_parameters = std::move(parameters_);
      Declare(report->parameters());
    }
    if (report->skipped()) AddBits(record.used, report->used());
    has_sparse |= !report->sparse().empty();
  }
  record.sent = has_sparse ? ReducedBitmap(reports) : record.used;
  AddBits(record.sent, launched_);
  return record;
}

void ParameterSet::Restore(const v1::ResumedSet& resumed) {
  Declare(resumed.declaration().parameters());
  plan_.set_version(0);
  AdoptPlan(resumed.plan());
  buffers_ = resumed.declaration().buffers();
  steps_ = resumed.steps();
  followed_ |= resumed.followed();
  bucket_times_ = {};
  ++restores_;
}

void ParameterSet::Release(std::uint32_t member) {
  released_[member] = true;
  ++release_count_;
}

v1::SetStatus ParameterSet::Status(const std::string& group,
                                   std::span<const std::uint32_t> ranks) const {
  v1::SetStatus status;
  status.set_name(name_);
  status.set_id(id());
  status.set_group(group);
  status.mutable_ranks()->Add(ranks.begin(), ranks.end());
  status.set_released(released_by_all());
  status.set_steps(steps());
  status.set_parameter_count(parameters().specs_size());
  status.set_backend(parameters().backend());
  *status.mutable_route() = route_;
  *status.mutable_averaging() = parameters().averaging();
  status.set_plan_version(plan().version());
  for (const v1::Bucket& bucket : plan().buckets()) {
    v1::BucketStatus& described = *status.add_buckets();
    described.set_launch(bucket.launch());
    for (const std::uint32_t index : bucket.parameters()) {
      const v1::TensorSpec& spec = parameters().specs(static_cast<int>(index));
      described.set_dtype(spec.dtype());
      described.set_bytes(described.bytes() + ByteSize(spec));
      described.add_parameters(spec.name());
    }
    status.set_bytes(status.bytes() + described.bytes());
  }
  bucket_times_.Describe(status);
  return status;
}

}  // namespace gradsync::server
