#include "client/observe/watched_model.h"

#include <utility>

#include "common/bitmap.h"

namespace gradsync::internal {

WatchedModel::WatchedModel(const GroupClient& group, v1::WatchedModel declaration)
    : coordinator_(group.coordinator()),
      id_(declaration.id()),
      name_(declaration.name()),
      framework_(declaration.framework()) {
  if (group.member() == 0)
    summary_key_ = coordinator_->summary().AddParameterSet(name_, group.size());
  coordinator_->summary().Declare(summary_key_, declaration.parameters());
  SetUnwatched("");
  v1::AttachRequest request;
  *request.mutable_watched_model() = std::move(declaration);
  coordinator_->Send(std::move(request));
}

void WatchedModel::SetUnwatched(std::string text) {
  coordinator_->summary().SetWatched(summary_key_, framework_, std::move(text));
}

v1::ModelRecord WatchedModel::AddStep(std::span<const std::uint32_t> used,
                                      std::span<const std::uint32_t> frozen) {
  v1::ModelRecord record;
  record.set_model(id_);
  for (const std::uint32_t index : used) SetBit(*record.mutable_used(), index);
  for (const std::uint32_t index : frozen) SetBit(*record.mutable_frozen(), index);
  coordinator_->summary().AddStep(summary_key_, record.used(), record.frozen());
  return record;
}

bool WatchedModel::NoteNonFinite(const GroupClient& group, std::uint64_t step,
                                 std::span<const std::string> parameters, bool loss_scaled,
                                 bool may_have_spread) {
  if (bad_steps_.Covers(step)) return false;
  auto [observation, is_routine] = bad_steps_.Add(step, loss_scaled, parameters);
  observation.set_group(group.handle());
  observation.set_model(name_);
  observation.set_may_have_spread(may_have_spread);
  v1::AttachRequest request;
  *request.mutable_non_finite() = std::move(observation);
  coordinator_->Send(std::move(request));
  return !is_routine;
}

absl::Status WatchedModel::StopForUpdate(const GroupClient& group, v1::NonFiniteUpdate update) {
  update.set_group(group.handle());
  update.set_model(name_);
  v1::AttachRequest request;
  *request.mutable_non_finite_update() = std::move(update);
  return coordinator_->RequestStop(std::move(request));
}

}  // namespace gradsync::internal
