#include "client/reduce/reducer.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/base/process_owned.h"
#include "client/base/utf8.h"
#include "client/reduce/tensors.h"
#include "client/transport/host/fingerprint.h"
#include "common/averaging.h"
#include "common/bitmap.h"
#include "common/protocol.h"
#include "common/status_macros.h"
#include "common/text.h"

namespace gradsync::internal {
namespace {

const GradientMemory& NoMemory() {
  static const GradientMemory* const none = new GradientMemory;
  return *none;
}

// Where `averaging` names no dtype for the wire, the worker's options do.
absl::StatusOr<v1::Parameters> DescribeParameters(std::span<const NamedTensor> tensors,
                                                  Placement placement, v1::Averaging averaging,
                                                  const WorkerOptions& options) {
  if (std::ssize(tensors) > kMaxParameters) {
    return absl::InvalidArgumentError(absl::StrCat("the model has ", tensors.size(),
                                                   " parameters; the limit is ", kMaxParameters));
  }
  if (averaging.wire_dtype() == v1::DATA_TYPE_UNSPECIFIED && options.wire_dtype) {
    averaging.set_wire_dtype(static_cast<v1::DataType>(*options.wire_dtype));
  }
  if (averaging.wire_dtype() == v1::DATA_TYPE_FLOAT32 || !averaging.hook().empty())
    averaging.clear_wire_dtype();
  if (averaging.wire_dtype() != v1::DATA_TYPE_UNSPECIFIED) averaging.set_in_place(false);
  v1::Parameters parameters;
  *parameters.mutable_averaging() = std::move(averaging);
  GRADSYNC_ASSIGN_OR_RETURN(*parameters.mutable_specs(), Describe(tensors));
  parameters.set_backend(static_cast<v1::Backend>(placement.backend));
  return parameters;
}

std::vector<TensorView> ViewsOf(std::span<const NamedTensor> tensors) {
  std::vector<TensorView> views;
  views.reserve(tensors.size());
  for (const NamedTensor& named : tensors) views.push_back(named.tensor);
  return views;
}

// A model's state can hold more than its declaration does, and unequal sizes must never reach a
// transport. The members compare digests, and only if those differ register the state, so that the
// coordinator names the difference.
absl::Status CompareState(GroupClient& group, std::span<const NamedTensor> state,
                          const v1::Parameters& parameters) {
  GRADSYNC_ASSIGN_OR_RETURN(Specs specs, Describe(state));
  const std::string digest = Digest(specs);
  GRADSYNC_ASSIGN_OR_RETURN(const auto digests, group.Exchange(digest));
  if (std::ranges::count(digests, digest) == group.size()) return absl::OkStatus();

  v1::Operation operation;
  v1::Register& request = *operation.mutable_register_set();
  request.set_name("the model's state");
  *request.mutable_parameters() = parameters;
  *request.mutable_buffers()->mutable_specs() = std::move(specs);
  return group.Ask(std::move(operation)).status();
}

}  // namespace

absl::StatusOr<v1::Fingerprint> FingerprintOf(std::span<const NamedTensor> values,
                                              std::uint64_t steps) {
  v1::Fingerprint fingerprint;
  fingerprint.set_steps(steps);
  for (const NamedTensor& value : values) {
    GRADSYNC_ASSIGN_OR_RETURN(const Segment segment, ElementSegment(value.tensor));
    const auto [projection, norm] = FingerprintOnHost(value.tensor.dtype, segment);
    fingerprint.add_projections(projection);
    fingerprint.add_norms(norm);
  }
  return fingerprint;
}

absl::StatusOr<std::shared_ptr<Reducer>> Reducer::Register(std::shared_ptr<GroupClient> group,
                                                           const Declaration& declaration) {
  v1::Operation operation;
  v1::Register& request = *operation.mutable_register_set();
  request.set_name(Clip(AsUtf8(declaration.name), kMaxNameBytes - std::size("...")));
  request.set_bucket_bytes(declaration.bucket_bytes);
  GRADSYNC_ASSIGN_OR_RETURN(*request.mutable_parameters(),
                            DescribeParameters(declaration.parameters, declaration.placement,
                                               declaration.averaging, group->link()->options()));
  GRADSYNC_ASSIGN_OR_RETURN(*request.mutable_buffers()->mutable_specs(),
                            Describe(declaration.buffers));

  std::shared_ptr<Reducer> reducer = OwnedByThisProcess(new Reducer(std::move(group)));
  reducer->name_ = request.name();
  if (const GroupClient& members = *reducer->group_; members.member() == 0) {
    reducer->summary_key_ = members.link()->summary().AddSet(request.name(), members.size());
  }
  reducer->agreed_buffers_ = request.buffers();
  reducer->entries_.resize(declaration.parameters.size());
  GRADSYNC_RETURN_IF_ERROR(reducer->DeclareBuffers(declaration.buffers));
  GRADSYNC_ASSIGN_OR_RETURN(const v1::Answer answer, reducer->group_->Ask(std::move(operation)));
  GRADSYNC_RETURN_IF_ERROR(reducer->Adopt(answer.registered(), declaration.placement));
  reducer->id_ = answer.registered().set();
  reducer->group_->Add(reducer->id_, reducer);
  return reducer;
}

Reducer::~Reducer() {
  if (id_ == 0) return;
  SendNonFinite();
  group_->Release(id_);
}

absl::Status Reducer::Adopt(const v1::Registered& registered, Placement placement) {
  std::unique_ptr<GroupTransport> connected;
  if (wire_ == nullptr || wire_->placement() != placement) {
    GRADSYNC_ASSIGN_OR_RETURN(connected, GroupTransport::Connect(*group_, placement));
    if (placement.backend != Backend::kCpu) TimeOnGpu(*group_->link(), placement.device);
  }
  GroupTransport& wire = connected != nullptr ? *connected : *wire_;
  GRADSYNC_ASSIGN_OR_RETURN(NonFiniteFlags alarms,
                            wire.NewAlarms(registered.parameters().specs_size()));
  const v1::Action action = group_->link()->ActionFor(v1::FINDING_KIND_NON_FINITE);
  if (action == v1::ACTION_IGNORE) alarms.reset();
  guards_updates_ = action == v1::ACTION_UNSPECIFIED || action == v1::ACTION_STOP;
  buckets_ = std::make_unique<Buckets>(wire, std::move(alarms), registered.parameters(),
                                       registered.plan(), group_->size());
  if (connected != nullptr) wire_ = std::move(connected);
  new_parameters_.reset();
  group_->link()->summary().Declare(summary_key_, registered.parameters());
  return absl::OkStatus();
}

absl::Status Reducer::DeclareParameters(std::span<const NamedTensor> parameters,
                                        Placement placement, const v1::Averaging& averaging) {
  const Placement current = wire_->placement();
  // The other members cannot see such a move, so they would not connect again.
  if (placement.backend == current.backend && placement.device != current.device) {
    return absl::UnimplementedError(
        absl::StrCat("the model moved from GPU ", current.device, " to GPU ", placement.device,
                     " after it was wrapped; move it first, or wrap it again"));
  }
  GRADSYNC_ASSIGN_OR_RETURN(new_parameters_, DescribeParameters(parameters, placement, averaging,
                                                                group_->link()->options()));
  new_placement_ = placement;
  const v1::Parameters& agreed = buckets_->parameters();
  if (placement == current && SameAveraging(new_parameters_->averaging(), agreed.averaging()) &&
      SameSpecs(new_parameters_->specs(), agreed.specs())) {
    new_parameters_.reset();
  }
  entries_.resize(parameters.size());
  AbandonBackward();
  return absl::OkStatus();
}

absl::Status Reducer::DeclareBuffers(std::span<const NamedTensor> buffers) {
  GRADSYNC_ASSIGN_OR_RETURN(Specs specs, Describe(buffers));
  new_buffers_.reset();
  if (!SameSpecs(specs, agreed_buffers_.specs())) {
    *new_buffers_.emplace().mutable_specs() = std::move(specs);
  }
  buffers_ = ViewsOf(buffers);
  return absl::OkStatus();
}

absl::Status Reducer::Broadcast(std::span<const NamedTensor> state, Placement placement, int root,
                                Stream stream) {
  if (placement != wire_->placement()) {
    return absl::UnimplementedError("the model changed device and has taken no step since");
  }
  const ScopedWait wait(wire_->progress(), group_->WaitFor("the broadcast of a model"), stream);
  GRADSYNC_RETURN_IF_ERROR(CompareState(*group_, state, buckets_->parameters()));
  return group_->size() > 1 ? wire_->Broadcast(ViewsOf(state), root, stream) : absl::OkStatus();
}

std::vector<BucketLayout> Reducer::Layouts() const {
  return has_changes() ? std::vector<BucketLayout>() : buckets_->Layouts();
}

bool Reducer::ClaimFingerprint() {
  if (in_backward_ || group_->size() == 1) return false;
  const bool is_due =
      steps_ % kStepsPerFingerprint == 0 &&
      group_->link()->ActionFor(v1::FINDING_KIND_REPLICA_DRIFT) != v1::ACTION_IGNORE;
  if (!is_due && !verdict_.wants_fingerprint()) return false;
  return std::exchange(fingerprinted_at_, steps_) != steps_ && !new_parameters_.has_value();
}

void Reducer::SetFingerprint(v1::Fingerprint fingerprint) {
  if (fingerprint.between_steps()) {
    SendFingerprint(std::move(fingerprint));
  } else {
    fingerprint_ = std::move(fingerprint);
  }
}

void Reducer::SendFingerprint(v1::Fingerprint fingerprint) {
  if (fingerprint.steps() < declared_at_) return;
  v1::AttachRequest request;
  *request.mutable_fingerprint() = std::move(fingerprint);
  request.mutable_fingerprint()->set_group(group_->handle());
  request.mutable_fingerprint()->set_set(id_);
  group_->link()->Send(std::move(request));
}

void Reducer::SendNonFinite() {
  // Indices of new parameters mean nothing to the old ones' watch.
  const auto order = new_parameters_.has_value() ? std::span<std::uint32_t>() : arrival_order_;
  const bool on_cpu = wire_->placement().backend == Backend::kCpu;
  for (auto& [seen, is_routine] : buckets_->watch().Collect(buckets_->parameters(), order)) {
    // Looking at the weights would make the host wait for a GPU, which routine must not cost.
    if (on_cpu || !is_routine) NoteNonFiniteStep(seen.step());
    seen.set_group(group_->handle());
    seen.set_model(name_);
    v1::AttachRequest request;
    *request.mutable_non_finite() = std::move(seen);
    group_->link()->Send(std::move(request));
  }
}

// Only the member on which a NaN began has seen it, and no member's optimizer may apply it.
absl::Status Reducer::ShareNonFinite() {
  if (group_->size() > 1) {
    GRADSYNC_ASSIGN_OR_RETURN(const bool any, wire_->AnyOnHost(non_finite_step_.has_value()));
    if (any) non_finite_step_ = steps_ - 1;
  }
  if (!non_finite_step_ || loss_scaled_ || role_ == Role::kFollow ||
      group_->link()->ActionFor(v1::FINDING_KIND_NON_FINITE) != v1::ACTION_STOP) {
    return absl::OkStatus();
  }
  return StopForUpdate("", v1::UPDATE_OUTCOME_PREVENTED);
}

std::optional<std::uint64_t> Reducer::NonFiniteStep() {
  if (wire_->placement().backend != Backend::kCpu) SendNonFinite();
  return non_finite_step_;
}

absl::Status Reducer::StopForUpdate(std::string_view parameter, v1::UpdateOutcome outcome) {
  v1::AttachRequest request;
  v1::NonFiniteUpdate& update = *request.mutable_non_finite_update();
  update.set_group(group_->handle());
  update.set_model(name_);
  update.set_step(non_finite_step_.value_or(steps_));
  update.set_parameter(std::string(parameter));
  update.set_outcome(outcome);
  return group_->link()->RequestStop(std::move(request));
}

bool Reducer::ChecksOnHost() const {
  return wire_->placement().backend == Backend::kCpu && buckets_->watch().is_on();
}

// What a hook reduces is never packed.
void Reducer::CheckDense(std::size_t index) {
  const Gradient& gradient = entries_[index].gradient;
  if (!ChecksOnHost() || !Contributes() || HasLeft(index) ||
      gradient.form != Gradient::Form::kDense) {
    return;
  }
  const v1::TensorSpec& spec = buckets_->parameters().specs(static_cast<int>(index));
  const absl::StatusOr<Layout> layout = PackingLayout(spec, gradient.memory.strides);
  if (!layout.ok()) return;
  const Segment values{.data = gradient.memory.data,
                       .count = ElementCount(SizesOf(spec.shape())),
                       .layout = *layout};
  NonFiniteTracker& watch = buckets_->watch();
  if (!IsFiniteOnHost(DTypeOf(spec), values)) *watch.alarm(index) = watch.mark();
}

// Rows are gathered as bytes, so packing does not see their values.
void Reducer::CheckRows(std::size_t index, const v1::SparseExchange& exchange) {
  if (!ChecksOnHost()) return;
  const v1::TensorSpec& spec = buckets_->parameters().specs(static_cast<int>(index));
  const auto rows = static_cast<std::int64_t>(exchange.rows(group_->member()));
  const Segment values{
      .data = entries_[index].gradient.rows.values,
      .count = rows * ElementCount(SizesOf(spec.shape()).subspan(exchange.sparse_dims()))};
  NonFiniteTracker& watch = buckets_->watch();
  if (!IsFiniteOnHost(DTypeOf(spec), values)) *watch.alarm(index) = watch.mark();
}

void Reducer::BeginBackward() {
  SendNonFinite();  // A GPU's news of earlier steps.
  in_backward_ = true;
  backward_began_ = Clock::now();
}

absl::Status Reducer::AllowLaunch() {
  may_launch_ = true;
  return LaunchReady();
}

absl::Status Reducer::LaunchReady() {
  if (!may_launch_ || new_parameters_.has_value()) return absl::OkStatus();
  return buckets_->LaunchReady(Sources(), producers_);
}

absl::Status Reducer::MarkReady(std::size_t index, Gradient gradient, Stream stream) {
  SetGradient(index, std::move(gradient));
  AddProducer(stream);
  if (++entries_[index].arrivals > 1) return absl::OkStatus();
  arrival_order_.push_back(index);
  if (!new_parameters_.has_value()) buckets_->Arrive(index);
  return LaunchReady();
}

void Reducer::SetGradient(std::size_t index, Gradient gradient) {
  entries_[index].gradient = std::move(gradient);
  entries_[index].late |= HasLeft(index);
}

void Reducer::Take(std::size_t index) {
  if (has_changes()) return;
  CheckDense(index);
  SetBit(taken_, index);
}

void Reducer::AbandonBackward() {
  Reset();
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    entries_[index].late = HasLeft(index);
  }
}

v1::SetReport Reducer::Report(Role role) {
  if (!in_backward_) BeginBackward();
  role_ = role;
  backward_ended_ = Clock::now();
  v1::SetReport report;
  report.set_set(id_);
  report.set_plan_version(buckets_->plan_version());
  report.set_applied_bypassed(std::exchange(applied_bypassed_, false));
  report.set_skipped(role == Role::kSkip);
  report.set_leave_divisor(role == Role::kSkip && leave_divisor_);
  if (new_parameters_.has_value()) *report.mutable_parameters() = *new_parameters_;
  const Placement placement = wire_->placement();
  if (placement.backend == Backend::kCpu && (!has_changes() || new_placement_ == placement)) {
    v1::Route& route = *report.mutable_route();
    route.set_shared_memory(wire_->route().shared_memory);
    route.set_gloo(wire_->route().gloo);
    route.set_obstacle(AsUtf8(wire_->route().obstacle));
  }
  if (new_buffers_.has_value()) *report.mutable_buffers() = *new_buffers_;

  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const auto& [gradient, arrivals, late] = entries_[index];
    if (gradient.used) SetBit(*report.mutable_used(), index);
    if (gradient.frozen) SetBit(*report.mutable_frozen(), index);
    if (arrivals > 1) SetBit(*report.mutable_repeated(), index);
    // What a skipping rank has sent already is not the zeros that it owes.
    if (late || (role == Role::kSkip && HasLeft(index))) SetBit(*report.mutable_late(), index);
    if (gradient.form == Gradient::Form::kDense && Contributes()) {
      SetBit(*report.mutable_dense(), index);
    }
    if (gradient.form == Gradient::Form::kRows) {
      v1::SparseGradient& sparse = *report.add_sparse();
      sparse.set_parameter(index);
      sparse.set_sparse_dims(gradient.rows.sparse_dims);
      sparse.set_rows(Contributes() ? gradient.rows.count : 0);
    }
  }

  frozen_ = report.frozen();

  if (steps_ == 0 || new_parameters_.has_value() || verdict_.wants_arrival_order()) {
    report.mutable_arrival_order()->Add(arrival_order_.begin(), arrival_order_.end());
  }
  for (const Clock::time_point ready : buckets_->ReadyTimes(backward_ended_)) {
    report.add_bucket_ready_us(Microseconds(ready - backward_began_));
  }
  return report;
}

void Reducer::Follow() {
  role_ = Role::kFollow;
  backward_began_ = backward_ended_ = Clock::now();
}

absl::Status Reducer::Send(Stream stream) {
  AddProducer(stream);
  return buckets_->LaunchRest(Sources(), producers_);
}

absl::Status Reducer::Discard(Stream stream) {
  taken_.clear();
  GRADSYNC_RETURN_IF_ERROR(Send(stream));
  const Buckets::Locate nowhere = [](std::size_t /*index*/) -> auto& { return NoMemory(); };
  return buckets_->Finish(nowhere, 1, stream).status();
}

absl::Status Reducer::Accept(v1::SetVerdict verdict, Stream stream) {
  verdict_ = std::move(verdict);
  GRADSYNC_RETURN_IF_ERROR(Send(stream));
  if (role_ == Role::kFollow) {
    if (!new_parameters_.has_value() && !new_buffers_.has_value()) return absl::OkStatus();
    return absl::FailedPreconditionError(
        "this rank's model changed after its last step, so it cannot follow the others' steps");
  }
  if (new_buffers_.has_value()) agreed_buffers_ = *std::move(new_buffers_);
  new_buffers_.reset();
  if (!verdict_.has_redeclared()) return absl::OkStatus();
  GRADSYNC_RETURN_IF_ERROR(Discard(stream));
  declared_at_ = steps_ + 1;
  return Adopt(verdict_.redeclared(), new_placement_);
}

std::vector<std::size_t> Reducer::MissingMemory() const {
  const std::string dense = DenseResults();
  std::vector<std::size_t> missing;
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    if (TestBit(dense, index) && entries_[index].gradient.form != Gradient::Form::kDense) {
      missing.push_back(index);
    }
  }
  return missing;
}

void Reducer::AddGradientSpans(std::size_t position, std::vector<GradientSpan>& spans) const {
  const Specs& specs = (new_parameters_ ? *new_parameters_ : buckets_->parameters()).specs();
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const Gradient& gradient = entries_[index].gradient;
    if (gradient.form != Gradient::Form::kDense) continue;
    const v1::TensorSpec& spec = specs[static_cast<int>(index)];
    spans.push_back(SpanOf({position, index}, gradient.memory.data, DTypeOf(spec),
                           SizesOf(spec.shape()), gradient.memory.strides));
  }
}

void Reducer::ReceiveRows(std::size_t index, void* coordinates, void* values) {
  entries_[index].gradient.rows.gathered_coordinates = coordinates;
  entries_[index].gradient.rows.gathered_values = values;
}

absl::Status Reducer::Complete(Stream stream) {
  const std::string dense = DenseResults();
  const Buckets::Select has_result = [&](std::size_t index) { return TestBit(dense, index); };
  const Buckets::Locate destinations = [&](std::size_t index) -> auto& {
    return has_result(index) ? entries_[index].gradient.memory : NoMemory();
  };
  if (!buckets_->parameters().averaging().hook().empty()) {
    ForEachBit(dense, [this](std::size_t index) { CheckDense(index); });
    taken_.clear();
  }
  GRADSYNC_RETURN_IF_ERROR(SendAfterVerdict(has_result, destinations, stream));
  GRADSYNC_ASSIGN_OR_RETURN(
      auto traces, buckets_->Finish(destinations, static_cast<int>(verdict_.divisor()), stream));

  if (group_->size() > 1) {
    const auto root = static_cast<int>(verdict_.buffer_root());
    GRADSYNC_RETURN_IF_ERROR(wire_->Broadcast(buffers_, root, stream));
  }
  for (const v1::SparseExchange& exchange : verdict_.sparse()) {
    const auto index = static_cast<int>(exchange.parameter());
    CheckRows(index, exchange);
    GRADSYNC_RETURN_IF_ERROR(GatherRows(*wire_, buckets_->parameters().specs(index), exchange,
                                        group_->member(), entries_[index].gradient.rows, stream));
  }

  buckets_->watch().Commit(steps_++, loss_scaled_);
  const bool on_cpu = wire_->placement().backend == Backend::kCpu;
  if (on_cpu) non_finite_step_.reset();
  SendNonFinite();
  if (on_cpu) GRADSYNC_RETURN_IF_ERROR(ShareNonFinite());
  if (auto taken = std::exchange(fingerprint_, std::nullopt)) SendFingerprint(*std::move(taken));
  group_->link()->summary().AddStep(summary_key_, verdict_.used(), frozen_);
  trace_ = {backward_began_, backward_ended_, std::move(traces)};
  if (verdict_.has_next_plan()) buckets_->Replan(verdict_.next_plan());
  Reset();
  return absl::OkStatus();
}

absl::Status Reducer::SendAfterVerdict(const Buckets::Select& chosen,
                                       const Buckets::Locate& destinations, Stream stream) {
  const auto& positions = verdict_.buckets();
  const auto divisor = static_cast<int>(verdict_.divisor());
  if (is_direct() && buckets_->launched() == 0) {
    for (const std::uint32_t position : positions) {
      GRADSYNC_RETURN_IF_ERROR(
          buckets_->AverageNow(position, chosen, Sources(), destinations, divisor));
    }
    return absl::OkStatus();
  }
  // In place, there is to be no second copy of the gradients, so only two buckets fly at a time.
  const int in_flight = buckets_->parameters().averaging().in_place() ? 2 : 0;
  for (int next = 0; next < positions.size() + in_flight; ++next) {
    if (in_flight > 0 && next >= in_flight) {
      GRADSYNC_RETURN_IF_ERROR(
          buckets_->Retire(positions[next - in_flight], destinations, divisor, stream));
    }
    if (next >= positions.size()) continue;
    GRADSYNC_RETURN_IF_ERROR(buckets_->LaunchSome(positions[next], chosen, Sources(), producers_));
  }
  return absl::OkStatus();
}

bool Reducer::HasLeft(std::size_t index) const {
  return !new_parameters_.has_value() && (buckets_->HasLeft(index) || TestBit(taken_, index));
}

Buckets::Locate Reducer::Sources() const {
  // Under new parameters the old plan's buckets only keep the members in step.
  return [this](std::size_t index) -> auto& {
    if (!Contributes() || new_parameters_.has_value()) return NoMemory();
    const Gradient& gradient = entries_[index].gradient;
    return gradient.form == Gradient::Form::kDense ? gradient.memory : NoMemory();
  };
}

std::string Reducer::DenseResults() const {
  std::string dense = verdict_.used();
  for (const v1::SparseExchange& exchange : verdict_.sparse()) {
    ClearBit(dense, exchange.parameter());
  }
  return dense;
}

void Reducer::AddProducer(Stream stream) {
  if (std::ranges::find(producers_, stream) == producers_.end()) producers_.push_back(stream);
}

void Reducer::Reset() {
  std::ranges::fill(entries_, Entry{});
  arrival_order_.clear();
  producers_.clear();
  role_ = Role::kStep;
  in_backward_ = false;
  may_launch_ = false;
  buckets_->BeginBackward();
}

}  // namespace gradsync::internal
