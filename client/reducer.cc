#include "client/reducer.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/process_owned.h"
#include "client/tensors.h"
#include "client/utf8.h"
#include "common/bitmap.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

const GradientMemory& NoMemory() {
  static const GradientMemory* const none = new GradientMemory;
  return *none;
}

absl::StatusOr<v1::Parameters> DescribeParameters(std::span<const NamedTensor> tensors,
                                                  Placement placement) {
  v1::Parameters parameters;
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
absl::Status CompareState(GroupLink& group, std::span<const NamedTensor> state,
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

absl::StatusOr<std::shared_ptr<Reducer>> Reducer::Register(std::shared_ptr<GroupLink> group,
                                                           const Declaration& declaration) {
  v1::Operation operation;
  v1::Register& request = *operation.mutable_register_set();
  request.set_name(AsUtf8(declaration.name));
  request.set_bucket_bytes(declaration.bucket_bytes);
  GRADSYNC_ASSIGN_OR_RETURN(*request.mutable_parameters(),
                            DescribeParameters(declaration.parameters, declaration.placement));
  GRADSYNC_ASSIGN_OR_RETURN(*request.mutable_buffers()->mutable_specs(),
                            Describe(declaration.buffers));

  const std::shared_ptr<Reducer> reducer = OwnedByThisProcess(new Reducer(std::move(group)));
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
  if (id_ != 0) group_->Release(id_);
}

absl::Status Reducer::Adopt(const v1::Registered& registered, Placement placement) {
  std::unique_ptr<Wire> replaced;
  if (wire_ == nullptr || wire_->placement() != placement) {
    GRADSYNC_ASSIGN_OR_RETURN(auto wire, Wire::Connect(*group_, placement));
    replaced = std::exchange(wire_, std::move(wire));
  }
  buckets_ =
      std::make_unique<Buckets>(*wire_, registered.parameters(), registered.plan(), group_->size());
  new_parameters_.reset();
  return absl::OkStatus();
}

absl::Status Reducer::DeclareParameters(std::span<const NamedTensor> parameters,
                                        Placement placement) {
  const Placement current = wire_->placement();
  // The other members cannot see such a move, so they would not connect again.
  if (placement.backend == current.backend && placement.device != current.device) {
    return absl::UnimplementedError(
        absl::StrCat("the model moved from GPU ", current.device, " to GPU ", placement.device,
                     " after it was wrapped; move it first, or wrap it again"));
  }
  GRADSYNC_ASSIGN_OR_RETURN(new_parameters_, DescribeParameters(parameters, placement));
  new_placement_ = placement;
  if (placement == current && SameSpecs(new_parameters_->specs(), buckets_->parameters().specs())) {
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
  GRADSYNC_RETURN_IF_ERROR(CompareState(*group_, state, buckets_->parameters()));
  return group_->size() > 1 ? wire_->Broadcast(ViewsOf(state), root, stream) : absl::OkStatus();
}

void Reducer::BeginBackward() {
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
  report.set_bypass(role == Role::kBypass);
  report.set_skipped(role == Role::kSkip);
  if (new_parameters_.has_value()) *report.mutable_parameters() = *new_parameters_;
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
  if (new_buffers_.has_value()) agreed_buffers_ = *std::exchange(new_buffers_, std::nullopt);
  if (!verdict_.has_redeclared()) return absl::OkStatus();
  GRADSYNC_RETURN_IF_ERROR(Discard(stream));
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

void Reducer::ReceiveRows(std::size_t index, void* coordinates, void* values) {
  entries_[index].gradient.rows.gathered_coordinates = coordinates;
  entries_[index].gradient.rows.gathered_values = values;
}

absl::Status Reducer::Complete(Stream stream) {
  const std::string dense = DenseResults();
  const Buckets::Select has_result = [&](std::size_t index) { return TestBit(dense, index); };
  for (const std::uint32_t position : verdict_.buckets()) {
    GRADSYNC_RETURN_IF_ERROR(buckets_->LaunchSome(position, has_result, Sources(), producers_));
  }
  const Buckets::Locate destinations = [&](std::size_t index) -> auto& {
    return has_result(index) ? entries_[index].gradient.memory : NoMemory();
  };
  GRADSYNC_ASSIGN_OR_RETURN(
      auto traces, buckets_->Finish(destinations, static_cast<int>(verdict_.divisor()), stream));

  if (group_->size() > 1) {
    const auto root = static_cast<int>(verdict_.buffer_root());
    GRADSYNC_RETURN_IF_ERROR(wire_->Broadcast(buffers_, root, stream));
  }
  for (const v1::SparseExchange& exchange : verdict_.sparse()) {
    const auto index = static_cast<int>(exchange.parameter());
    GRADSYNC_RETURN_IF_ERROR(GatherRows(*wire_, buckets_->parameters().specs(index), exchange,
                                        group_->member(), entries_[index].gradient.rows, stream));
  }

  ++steps_;
  trace_ = {backward_began_, backward_ended_, std::move(traces)};
  if (verdict_.has_next_plan()) buckets_->Replan(verdict_.next_plan());
  Reset();
  return absl::OkStatus();
}

bool Reducer::HasLeft(std::size_t index) const {
  return !new_parameters_.has_value() && buckets_->HasLeft(index);
}

Buckets::Locate Reducer::Sources() const {
  // Under new parameters the old plan's buckets only keep the members in step.
  return [this](std::size_t index) -> auto& {
    if (!Contributes() || new_parameters_.has_value()) return NoMemory();
    const Gradient& gradient = entries_[index].gradient;
    return gradient.form == Gradient::Form::kDense ? gradient.memory : NoMemory();
  };
}

// A bitmap of the used parameters that are reduced, not gathered as rows.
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
