// Averages one parameter set's gradients on one rank. PyTorch and the C++ API both drive this
// class.
#ifndef GRADSYNC_CLIENT_REDUCE_REDUCER_H_
#define GRADSYNC_CLIENT_REDUCE_REDUCER_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/control/group_client.h"
#include "client/observe/fingerprint_reporter.h"
#include "client/observe/non_finite_guard.h"
#include "client/reduce/backward_state.h"
#include "client/reduce/bucket_queue.h"
#include "client/reduce/group_transport.h"
#include "client/reduce/hook_carrier.h"
#include "client/reduce/launch_order.h"
#include "client/reduce/model_declaration.h"
#include "client/reduce/transport_carrier.h"

namespace gradsync::internal {

// When the last step's backward ran, and when its buckets were in flight.
struct StepTrace {
  Clock::time_point backward_began;
  Clock::time_point backward_ended;
  std::vector<BucketTrace> buckets;
};

// Launches buckets as backward fills them, and applies the step's verdict. One thread at a time.
//
// Lists of tensors are sorted by name, and a parameter's index is its position in the list that was
// declared last.
//
// For each backward, call BeginBackward(), then MarkReady() and AllowLaunch() in any order, then
// SetGradient() for whatever else the rank holds. End it with Step::Take() (step.h), or with
// AbandonBackward(). The reducer borrows the gradients' memory until then, and writes it only after
// the verdict. The exception is a gradient that lives in its bucket (TransportCarrier::Lend()).
class Reducer : public OrderedSet {
 public:
  // Gives the framework's process group for tensors with a placement, or null if it has none.
  using ProcessGroups = std::function<absl::StatusOr<std::shared_ptr<ProcessGroup>>(Placement)>;
  // Told of the parameters whose bucket is about to be launched without them, during backward. If
  // such a gradient lives in the bucket, the callee must move it out.
  using Withhold = std::function<absl::Status(std::span<const std::uint32_t> parameters)>;

  struct Registration {
    std::string name;
    std::vector<NamedTensor> parameters;  // With their gradients' dtypes; the data is not read.
    std::vector<NamedTensor> buffers;
    Placement placement;
    std::uint64_t bucket_bytes = 0;  // Zero picks the default.
    v1::Averaging averaging = {};
    // The rest is for a framework. All its reducers in one group must share `launch_order`.
    ProcessGroups process_groups = nullptr;
    std::shared_ptr<LaunchOrder> launch_order = std::make_shared<LaunchOrder>();
    Withhold withhold = nullptr;
    std::string planner = {};  // From SavePlanner(), to go on with an earlier job's plans.
  };

  // An operation of the group, in which the vote compares the members' models.
  static absl::StatusOr<std::shared_ptr<Reducer>> Register(std::shared_ptr<GroupClient> group,
                                                           const Registration& registration);
  ~Reducer() override;

  // An encoded `PlannerState`, which is empty except on member 0. Call it between steps.
  [[nodiscard]] std::string SavePlanner() const;

  [[nodiscard]] GroupClient& group() const { return *group_; }
  [[nodiscard]] std::uint32_t id() const { return id_; }
  [[nodiscard]] std::uint64_t steps() const { return steps_; }
  // The current step's verdict once it has come, and until then the last step's.
  [[nodiscard]] const v1::SetVerdict& verdict() const { return verdict_; }
  [[nodiscard]] const StepTrace& last_trace() const { return trace_; }

  [[nodiscard]] const ModelDeclaration& declaration() const { return declaration_; }
  [[nodiscard]] const BucketQueue& queue() const override { return queue_; }
  [[nodiscard]] bool needs_order() const override {
    return uses_hook() || !route().process_group.empty();
  }
  [[nodiscard]] const Route& route() const { return transport_->route(); }
  BackwardState& backward() { return backward_; }
  TransportCarrier& transport_carrier() { return *transport_carrier_; }
  NonFiniteGuard& non_finite() { return non_finite_; }
  FingerprintReporter& fingerprints() { return fingerprints_; }

  // Says what the model is now. The next step has the members agree on any change. Parameters may
  // not be declared during a backward.
  absl::Status DeclareParameters(std::span<const NamedTensor> parameters, Placement placement,
                                 const v1::Averaging& averaging);
  absl::Status DeclareBuffers(std::span<const NamedTensor> buffers) {
    return declaration_.DeclareBuffers(buffers);
  }

  // Gives the carrier that is used while the agreed declaration names a hook.
  void SetHook(std::shared_ptr<HookCarrier> hook);

  // An operation of the group: compares the members' `state`, and overwrites it with the root's.
  absl::Status Broadcast(std::span<const NamedTensor> state, Placement placement, int root,
                         Stream stream);

  // As FingerprintReporter::Claim(), but false while the values may not be those of the last step.
  bool ClaimFingerprint();

  void BeginBackward();
  [[nodiscard]] bool in_backward() const { return in_backward_; }

  // Lets buckets be launched during this backward. The backward must be certain to end in a step.
  // If needs_order(), the LaunchOrder decides when.
  absl::Status AllowLaunch();

  // A gradient has arrived, perhaps not for the first time. It was computed on `stream`.
  absl::Status MarkReady(std::size_t index, Gradient gradient, Stream stream);

  // Replaces what the rank holds for a parameter. If its bucket has been launched, it is late.
  void SetGradient(std::size_t index, Gradient gradient);

  // Whether the parameter's bucket has been launched in this step.
  [[nodiscard]] bool IsLaunched(std::size_t index) const;

  // The backward raised, or was not a step. Launched buckets stay in flight, and the next step
  // reduces them again.
  void AbandonBackward();

 private:
  // Step calls the next group of methods, in the order in which they stand here.
  friend class Step;

  // Fixes the rank's role. `stream` is that of the step.
  void EndBackward(Role role, Stream stream);
  // Gives a hook the buckets that were not in the schedule, if they must precede the report.
  absl::Status LaunchHookBeforeReport();
  v1::SetReport Report();
  // Launches the transport's remaining eager and held buckets. Every step sends them all.
  absl::Status LaunchRest();
  // Takes the verdict, and with it any changed declaration.
  absl::Status Accept(v1::SetVerdict verdict, Stream stream);
  // Reduces what remains, and writes the gradients and buffers. A hook's results are left to
  // FinishHook().
  absl::Status Complete(Stream stream);
  // Has the hook, if there is one, finish the step that Complete() has just ended.
  absl::Status FinishHook(Role role);

  // Stands in for EndBackward() and Report() on a rank that is out of data.
  void Follow(Stream stream);
  // Stands in for Accept() and all that follows: launches the rest, and drops all results.
  absl::Status Discard(Stream stream);

  Reducer(std::shared_ptr<GroupClient> group, const Registration& registration,
          const std::string& name, std::uint32_t id);

  absl::StatusOr<bool> CanBeScheduled() override;
  [[nodiscard]] bool is_next_ready() const override {
    return may_launch_ && queue_.next_is_ready();
  }
  absl::Status LaunchNext() override;
  absl::StatusOr<bool> IsBusy() override { return carrier().IsBusy(); }
  absl::Status AwaitIdle() override { return carrier().AwaitIdle(); }

  // Sets everything up for a declaration on which the members have just agreed.
  absl::Status Adopt(const v1::Registered& registered, Placement placement);
  [[nodiscard]] bool uses_hook() const {
    return hook_carrier_ != nullptr && !declaration_.agreed().averaging().hook().empty();
  }
  BucketCarrier& carrier();
  [[nodiscard]] BucketSources Sources() const;
  // Notes what the next bucket will lack if it is launched now, before backward has ended.
  absl::Status NoteEarlyLaunch();
  absl::Status LaunchReady();
  absl::Status GatherSparse(Stream stream);
  void CheckUnpackedGradients(const std::string& dense_results);
  void MarkLaunchedAsLate();
  void ResetBackward();

  const std::shared_ptr<GroupClient> group_;
  const std::uint32_t id_;
  const ProcessGroups process_groups_;
  const std::shared_ptr<LaunchOrder> launch_order_;
  const Withhold withhold_;
  std::uint64_t summary_key_ = 0;  // For RunSummary. Zero on all members but the first.
  ModelDeclaration declaration_;

  // The transport comes first, because the flags and slots below must be destroyed before it is.
  std::unique_ptr<GroupTransport> transport_;
  NonFiniteGuard non_finite_;
  FingerprintReporter fingerprints_;
  std::unique_ptr<TransportCarrier> transport_carrier_;
  std::shared_ptr<HookCarrier> hook_carrier_;
  BucketQueue queue_;  // Tracks the buckets of the active carrier's plan.

  BackwardState backward_;
  bool in_backward_ = false;
  bool has_ended_ = false;  // EndBackward() has run.
  bool may_launch_ = false;
  Clock::time_point backward_began_;
  Clock::time_point backward_ended_;
  std::size_t launched_before_report_ = 0;  // Kept from Complete() for FinishHook().
  // A bitmap of the parameters whose bucket has been launched with zeros in their place, before
  // backward had ended. Report() narrows it to those that have a gradient after all.
  std::string withheld_;
  std::string frozen_;  // The bitmap in the last report.

  v1::SetVerdict verdict_;
  std::uint64_t steps_ = 0;
  StepTrace trace_;
};

// A bitmap of the used parameters that get a dense average, as opposed to gathered sparse rows.
std::string DenseResults(const v1::SetVerdict& verdict);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_REDUCER_H_
