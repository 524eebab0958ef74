#ifndef GRADSYNC_CLIENT_REDUCE_REDUCER_H_
#define GRADSYNC_CLIENT_REDUCE_REDUCER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/control/group_client.h"
#include "client/reduce/buckets.h"
#include "client/reduce/group_transport.h"
#include "client/reduce/overlap.h"
#include "client/reduce/sparse.h"

namespace gradsync::internal {

// What a rank holds for one parameter.
struct Gradient {
  enum class Form : std::uint8_t { kAbsent, kDense, kRows };

  Form form = Form::kAbsent;
  // A dense gradient. With kAbsent, at most a place for the result.
  GradientMemory memory = {};
  SparseRows rows = {};
  bool used = false;  // It got a gradient since the last step.
  bool frozen = false;
};

// A rank's part in one set's step.
enum class Role : std::uint8_t {
  kStep,    // It ran a synchronised backward.
  kSkip,    // It sends zeros, and takes the result.
  kFollow,  // It is out of data: it sends zeros, and takes only the buffers.
};

// The buckets of the last step, against its backward.
struct StepTrace {
  Clock::time_point backward_began;
  Clock::time_point backward_ended;
  std::vector<BucketTrace> buckets;
};

// The fingerprint of `values`, which are in host memory, after `steps`.
absl::StatusOr<v1::Fingerprint> FingerprintOf(std::span<const NamedTensor> values,
                                              std::uint64_t steps);

// One parameter set on one rank. Lists of tensors are sorted by name, and a parameter's index is
// its position in the latest list. One thread at a time.
//
// A backward is BeginBackward(), then MarkReady() and AllowLaunch() in any order, then
// SetGradient() for whatever else the rank holds. It ends in a Step (step.h), or with
// AbandonBackward(). Memory is borrowed until then, and written only by Complete().
class Reducer {
 public:
  struct Declaration {
    std::string name;
    std::vector<NamedTensor> parameters;  // With their gradients' dtypes; the data is not read.
    std::vector<NamedTensor> buffers;
    Placement placement;
    std::uint64_t bucket_bytes = 0;
    v1::Averaging averaging = {};
  };

  // An operation of the group, which compares the members' declarations.
  static absl::StatusOr<std::shared_ptr<Reducer>> Register(std::shared_ptr<GroupClient> group,
                                                           const Declaration& declaration);
  ~Reducer();

  [[nodiscard]] GroupClient& group() const { return *group_; }
  [[nodiscard]] std::uint32_t id() const { return id_; }
  [[nodiscard]] std::uint64_t plan_version() const { return buckets_->plan_version(); }
  [[nodiscard]] const StepTrace& last_trace() const { return trace_; }

  // Of the current step once it is accepted, and until then of the last one.
  [[nodiscard]] const v1::SetVerdict& verdict() const { return verdict_; }
  [[nodiscard]] std::uint64_t steps() const { return steps_; }

  // Nothing leaves before the verdict, because the route needs no copy of the gradients.
  [[nodiscard]] bool is_direct() const { return wire_->route().is_direct(); }

  // Buckets have left for a step that no verdict has ended.
  [[nodiscard]] bool step_is_open() const { return buckets_->launched() > 0 || !taken_.empty(); }
  [[nodiscard]] bool HasLeft(std::size_t index) const;

  // Changes are local; the next step has the members agree on them. Not during a backward.
  absl::Status DeclareParameters(std::span<const NamedTensor> parameters, Placement placement,
                                 const v1::Averaging& averaging);
  [[nodiscard]] bool has_changes() const { return new_parameters_.has_value(); }

  // The buffers that the next step will read or overwrite.
  absl::Status DeclareBuffers(std::span<const NamedTensor> buffers);

  // An operation of the group: compares the members' `state`, and overwrites it with the root's.
  absl::Status Broadcast(std::span<const NamedTensor> state, Placement placement, int root,
                         Stream stream);

  // Whether gradients that overflow now and then are no news, from the current step on.
  void SetLossScaled(bool scaled) { loss_scaled_ = scaled; }

  // Whether a step that this rank skips is averaged over the other ranks alone, from now on.
  void SetLeaveDivisor(bool leave) { leave_divisor_ = leave; }

  // For averaging in place: where the plan puts each gradient that is sent before the verdict.
  // Empty while there are changes. A gradient that lies at its place in the memory lent to its
  // bucket is not copied, and is overwritten from when that bucket leaves.
  [[nodiscard]] std::vector<BucketLayout> Layouts() const;
  void Lend(std::size_t position, FlatMemory memory) {
    buckets_->Lend(position, std::move(memory));
  }

  // The step whose gradients may have spoiled the weights, or may be about to. On the CPU it is the
  // last step, if any member's gradients were not finite in it. On a GPU it is the earliest step in
  // which this member's were not, once the GPU has got there, until ForgetNonFiniteStep().
  std::optional<std::uint64_t> NonFiniteStep();
  // For gradients that packing does not see.
  void NoteNonFiniteStep(std::uint64_t step) { non_finite_step_ = non_finite_step_.value_or(step); }
  void ForgetNonFiniteStep() { non_finite_step_.reset(); }
  // Whether the job is to stop when a gradient that is not finite reaches an optimizer.
  [[nodiscard]] bool guards_updates() const { return guards_updates_; }
  // Stops the job for that, and returns the stop. `parameter` is for people, and may be empty.
  absl::Status StopForUpdate(std::string_view parameter, v1::UpdateOutcome outcome);

  // An optimizer has applied gradients that bypassed the wrapper. The next report says so.
  void NoteBypassedUpdate() { applied_bypassed_ = true; }

  // True once after wrapping, after every 100th step, and when a verdict asks. The first forward to
  // ask then gives a fingerprint, at once or when a GPU has computed it. That is sent at the end of
  // the next step, unless it was taken `between_steps`.
  bool ClaimFingerprint();
  void SetFingerprint(v1::Fingerprint fingerprint);

  void BeginBackward();
  [[nodiscard]] bool in_backward() const { return in_backward_; }

  // Lets buckets leave during this backward, which must then be certain to end in a step.
  absl::Status AllowLaunch();

  // Keeps the remaining buckets back until this backward ends.
  void Hold() { may_launch_ = false; }

  // A gradient has arrived, perhaps not for the first time. `stream` produced it.
  absl::Status MarkReady(std::size_t index, Gradient gradient, Stream stream);

  // Replaces what the rank holds. If its bucket has left, that is done again.
  void SetGradient(std::size_t index, Gradient gradient);

  // For a set with a hook: that is about to get this gradient, so any later change is late.
  void Take(std::size_t index);

  // The backward threw, or was not a step. Buckets that left stay in flight, and will be redone.
  void AbandonBackward();

  // These are called by a Step, in this order. Send() may also come after the verdict.
  v1::SetReport Report(Role role);
  void Follow();
  absl::Status Send(Stream stream);
  [[nodiscard]] absl::Status transport_health() const { return wire_->health(); }
  absl::Status Accept(v1::SetVerdict verdict, Stream stream);

  // In place of Accept(): sends the buckets that are always sent, and drops their results.
  absl::Status Discard(Stream stream);

  // After Accept(): a bitmap of the used parameters that are reduced, not gathered as rows.
  [[nodiscard]] std::string DenseResults() const;

  // After Accept(): the parameters that get a dense result but have no dense memory yet. Give it
  // with SetGradient().
  [[nodiscard]] std::vector<std::size_t> MissingMemory() const;

  // Appends the bytes that each dense gradient spans, with `position` and its index.
  void AddGradientSpans(std::size_t position, std::vector<GradientSpan>& spans) const;

  // After Accept(), for a parameter in the verdict's `sparse`: where the gathered rows go.
  void ReceiveRows(std::size_t index, void* coordinates, void* values);

  // Ends the step: sends what remains, and writes the gradients and buffers.
  absl::Status Complete(Stream stream);

 private:
  struct Entry {
    Gradient gradient;
    int arrivals = 0;  // In this backward.
    bool late = false;
  };

  explicit Reducer(std::shared_ptr<GroupClient> group) : group_(std::move(group)) {}

  absl::Status Adopt(const v1::Registered& registered, Placement placement);
  absl::Status LaunchReady();
  [[nodiscard]] bool Contributes() const { return role_ == Role::kStep; }
  [[nodiscard]] Buckets::Locate Sources() const;
  absl::Status SendAfterVerdict(const Buckets::Select& chosen, const Buckets::Locate& destinations,
                                Stream stream);
  void AddProducer(Stream stream);
  void Reset();
  // Tells the coordinator what this rank has noticed by itself.
  void SendNonFinite();
  void SendFingerprint(v1::Fingerprint fingerprint);
  absl::Status ShareNonFinite();
  [[nodiscard]] bool ChecksOnHost() const;
  void CheckDense(std::size_t index);
  void CheckRows(std::size_t index, const v1::SparseExchange& exchange);

  const std::shared_ptr<GroupClient> group_;
  std::uint32_t id_ = 0;
  std::string name_;
  std::uint64_t summary_key_ = 0;  // Zero but on the first member.
  std::unique_ptr<GroupTransport> wire_;
  std::unique_ptr<Buckets> buckets_;  // Of the agreed parameters.

  // Local changes that no step has agreed on yet.
  std::optional<v1::Parameters> new_parameters_;
  Placement new_placement_;
  std::optional<v1::Buffers> new_buffers_;

  v1::Buffers agreed_buffers_;
  std::vector<TensorView> buffers_;

  std::vector<Entry> entries_;
  std::vector<std::uint32_t> arrival_order_;
  std::vector<Stream> producers_;
  std::string taken_;  // Bitmap; see Take().
  bool leave_divisor_ = false;
  Role role_ = Role::kStep;
  bool in_backward_ = false;
  bool may_launch_ = false;
  Clock::time_point backward_began_;
  Clock::time_point backward_ended_;

  v1::SetVerdict verdict_;
  std::uint64_t steps_ = 0;
  StepTrace trace_;

  bool loss_scaled_ = false;
  bool guards_updates_ = false;
  std::optional<std::uint64_t> non_finite_step_;
  bool applied_bypassed_ = false;
  std::string frozen_;             // As last reported.
  std::uint64_t declared_at_ = 0;  // Fingerprints of fewer steps are of other parameters.
  std::optional<std::uint64_t> fingerprinted_at_;
  std::optional<v1::Fingerprint> fingerprint_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_REDUCER_H_
