#include "server/core/detectors/watched_gradients.h"

#include <algorithm>

#include "common/bitmap.h"
#include "common/tensors.h"

namespace gradsync::server {
namespace {

constexpr std::size_t kWatchedModelsShown = 8;

// The members' records of the model `id`, as MissingGradients reads them. Empty if one has none.
std::vector<v1::SetReport> ReportsOfModel(std::span<const v1::BackwardRecord> records,
                                          std::uint64_t id) {
  std::vector<v1::SetReport> reports;
  for (const v1::BackwardRecord& record : records) {
    const auto found = std::ranges::find(record.models(), id, &v1::ModelRecord::model);
    if (found == record.models().end()) return {};
    reports.emplace_back().set_used(found->used());
    reports.back().set_frozen(found->frozen());
  }
  return reports;
}

}  // namespace

void WatchedGradients::Observe(std::span<const v1::BackwardRecord> records, const Group& group,
                               const WatchedModels& declared, const Roster& roster,
                               std::vector<FindingDraft>& findings) {
  for (const v1::ModelRecord& first : records.front().models()) {
    const auto declaration = declared.Find(first.model());
    const std::vector<v1::SetReport> reports = ReportsOfModel(records, first.model());
    if (declaration == nullptr || reports.empty()) continue;
    SetStepRecord step{.summary = {.used_by_all = first.used(), .frozen_on_all = first.frozen()}};
    std::vector<const v1::SetReport*> by_member;
    for (const v1::SetReport& report : reports) {
      by_member.push_back(&report);
      AddBits(step.summary.used_by_any, report.used());
      KeepBits(step.summary.used_by_all, report.used());
      KeepBits(step.summary.frozen_on_all, report.frozen());
    }
    Model& model = FindOrAdd(declaration);
    step.reports = by_member;
    step.step = model.steps++;
    if (model.missing.Observe(declaration->parameters(), model.differentiable, step)) {
      findings.push_back(MissingGradientNote(model.Status(group), roster));
    }
  }
}

WatchedGradients::Model& WatchedGradients::FindOrAdd(
    const std::shared_ptr<const v1::WatchedModel>& declaration) {
  const auto found = std::ranges::find(models_, declaration, &Model::declaration);
  if (found != models_.end()) return *found;
  if (models_.size() == kWatchedModelsShown) models_.pop_front();
  models_.push_back({declaration, DifferentiableBitmap(declaration->parameters())});
  return models_.back();
}

void WatchedGradients::Describe(const Group& group, v1::JobStatus& status) const {
  for (const Model& model : models_) *status.add_sets() = model.Status(group);
}

v1::SetStatus WatchedGradients::Model::Status(const Group& group) const {
  v1::SetStatus status;
  status.set_name(declaration->name());
  status.set_framework(declaration->framework());
  status.set_group(group.name());
  status.mutable_ranks()->Add(group.ranks().begin(), group.ranks().end());
  status.set_steps(steps);
  status.set_parameter_count(declaration->parameters().specs_size());
  for (const v1::TensorSpec& spec : declaration->parameters().specs()) {
    status.add_parameters(spec.name());
    status.set_bytes(status.bytes() + ByteSize(spec));
  }
  missing.Describe(declaration->parameters(), group.ranks(), status);
  return status;
}

}  // namespace gradsync::server
