// Tells the coordinator of NaN and infinity in a parameter set's gradients, and remembers the step,
// so that the job can be stopped before an optimizer spoils the weights.
#ifndef GRADSYNC_CLIENT_OBSERVE_NON_FINITE_GUARD_H_
#define GRADSYNC_CLIENT_OBSERVE_NON_FINITE_GUARD_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/control/group_client.h"
#include "client/observe/non_finite_tracker.h"

namespace gradsync::internal {

// Whether `action`, the policy for `non-finite`, stops a job when such a gradient reaches an
// optimizer.
inline bool GuardsUpdates(v1::Action action) {
  return action == v1::ACTION_UNSPECIFIED || action == v1::ACTION_STOP;
}

// One thread at a time.
class NonFiniteGuard {
 public:
  // `group` must outlive the guard. `model` is the parameter set's name, for findings.
  NonFiniteGuard(GroupClient& group, std::string model);

  // Starts to watch a new declaration. `flags` has a flag for each of `parameters`, which must stay
  // alive and unchanged until the next call.
  void Declare(const v1::Parameters& parameters, NonFiniteFlags flags);

  // Holds the flags that packing raises.
  NonFiniteTracker& tracker() { return tracker_; }

  // Says whether the loss is scaled from the current step on. Gradients then overflow now and then
  // as a matter of routine, and the scaler skips those steps.
  void SetLossScaled(bool scaled) { loss_scaled_ = scaled; }

  [[nodiscard]] bool guards_updates() const { return GuardsUpdates(action_); }

  // The step whose gradients may have spoiled the weights, or may be about to. On the CPU it is the
  // last step, if any member's gradients were not finite in it. On a GPU it is the earliest step in
  // which this member's were not, from when the GPU has reached that step until ForgetSuspect().
  std::optional<std::uint64_t> SuspectStep();
  // Records a suspect step, unless there is one already. This is for gradients that packing never
  // sees, such as a communication hook's on a GPU.
  void NoteSuspect(std::uint64_t step) { suspect_step_ = suspect_step_.value_or(step); }
  void ForgetSuspect() { suspect_step_.reset(); }

  // Stops the job because of the suspect step, and returns that stop. `parameter` is shown in the
  // finding, and may be empty.
  absl::Status StopForUpdate(std::string_view parameter, v1::UpdateOutcome outcome);

  // Sends the coordinator the flags that have been raised so far. A GPU raises them only when it
  // reaches the packing kernel, which can be steps after the host queued it.
  void SendRaisedFlags() { SendRaisedFlags({}); }

  // Ends the step numbered `step`. `arrival_order` sorts the parameters in a finding. On the CPU,
  // `any_member` is called to learn whether any member passes true. Returns the job's stop if the
  // user has asked to stop at once, unless the rank `is_following`.
  absl::Status EndStep(std::uint64_t step, std::span<const std::uint32_t> arrival_order,
                       bool is_following,
                       const std::function<absl::StatusOr<bool>(bool)>& any_member);

 private:
  [[nodiscard]] bool is_on_cpu() const { return parameters_->backend() == v1::BACKEND_CPU; }
  void SendRaisedFlags(std::span<const std::uint32_t> arrival_order);

  GroupClient& group_;
  const std::string model_;
  const v1::Action action_;
  const v1::Parameters* parameters_ = &v1::Parameters::default_instance();
  NonFiniteTracker tracker_{nullptr, 0};
  bool loss_scaled_ = false;
  std::uint64_t steps_ = 0;
  std::optional<std::uint64_t> suspect_step_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_OBSERVE_NON_FINITE_GUARD_H_
