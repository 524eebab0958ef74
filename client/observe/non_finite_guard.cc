#include "client/observe/non_finite_guard.h"

#include "common/status_macros.h"

namespace gradsync::internal {

NonFiniteGuard::NonFiniteGuard(GroupClient& group, std::string model)
    : group_(group),
      model_(std::move(model)),
      action_(group.coordinator()->ActionFor(v1::FINDING_KIND_NON_FINITE)) {}

void NonFiniteGuard::Declare(const v1::Parameters& parameters, NonFiniteFlags flags) {
  if (action_ == v1::ACTION_IGNORE) flags.reset();
  parameters_ = &parameters;
  tracker_ = NonFiniteTracker(std::move(flags), parameters.specs_size());
}

std::optional<std::uint64_t> NonFiniteGuard::SuspectStep() {
  if (!is_on_cpu()) SendRaisedFlags();
  return suspect_step_;
}

absl::Status NonFiniteGuard::StopForUpdate(std::string_view parameter, v1::UpdateOutcome outcome) {
  v1::AttachRequest request;
  v1::NonFiniteUpdate& update = *request.mutable_non_finite_update();
  update.set_group(group_.handle());
  update.set_model(model_);
  update.set_step(suspect_step_.value_or(steps_));
  update.set_parameter(std::string(parameter));
  update.set_outcome(outcome);
  return group_.coordinator()->RequestStop(std::move(request));
}

void NonFiniteGuard::SendRaisedFlags(std::span<const std::uint32_t> arrival_order) {
  for (auto& [observation, is_routine] : tracker_.Collect(*parameters_, arrival_order)) {
    // A suspect step has the caller read the weights, which makes the host wait for a GPU. A loss
    // scaler's routine overflow must not cost that.
    if (is_on_cpu() || !is_routine) NoteSuspect(observation.step());
    observation.set_group(group_.handle());
    observation.set_model(model_);
    v1::AttachRequest request;
    *request.mutable_non_finite() = std::move(observation);
    group_.coordinator()->Send(std::move(request));
  }
}

absl::Status NonFiniteGuard::EndStep(std::uint64_t step,
                                     std::span<const std::uint32_t> arrival_order,
                                     bool is_following,
                                     const std::function<absl::StatusOr<bool>(bool)>& any_member) {
  steps_ = step + 1;
  tracker_.Commit(step, loss_scaled_);
  if (is_on_cpu()) ForgetSuspect();
  SendRaisedFlags(arrival_order);
  if (!is_on_cpu()) return absl::OkStatus();

  // Only the member on which a NaN began has a raised flag, but the average brings the NaN to every
  // member's optimizer.
  if (group_.size() > 1) {
    GRADSYNC_ASSIGN_OR_RETURN(const bool any, any_member(suspect_step_.has_value()));
    if (any) suspect_step_ = step;
  }
  if (!suspect_step_ || loss_scaled_ || is_following || action_ != v1::ACTION_STOP) {
    return absl::OkStatus();
  }
  return StopForUpdate("", v1::UPDATE_OUTCOME_PREVENTED);
}

}  // namespace gradsync::internal
