#include "client/reduce/reducer.h"

#include <algorithm>

#include "client/base/process_owned.h"
#include "client/base/utf8.h"
#include "client/reduce/host_checks.h"
#include "client/reduce/sparse.h"
#include "client/reduce/tensors.h"
#include "common/bitmap.h"
#include "common/protocol.h"
#include "common/status_macros.h"
#include "common/text.h"

namespace gradsync::internal {
namespace {

// A model's state can hold tensors that its declaration does not, and tensors of unequal sizes must
// never reach a transport. So the members compare digests. Only if those differ do they register
// the state, which stops the job and has the coordinator name the difference.
absl::Status CompareState(GroupClient& group, std::span<const NamedTensor> state,
                          const v1::Parameters& parameters) {
  GRADSYNC_ASSIGN_OR_RETURN(Specs specs, Describe(state));
  GRADSYNC_ASSIGN_OR_RETURN(const v1::Exchanged digests, group.Exchange(Digest(specs)));
  if (digests.runs_size() == 1) return absl::OkStatus();

  v1::Operation operation;
  v1::Register& request = *operation.mutable_register_set();
  request.set_name("the model's state");
  *request.mutable_parameters() = parameters;
  *request.mutable_buffers()->mutable_specs() = std::move(specs);
  return group.Ask(std::move(operation)).status();
}

}  // namespace

std::string DenseResults(const v1::SetVerdict& verdict) {
  std::string dense = verdict.used();
  for (const v1::SparseExchange& exchange : verdict.sparse()) ClearBit(dense, exchange.parameter());
  return dense;
}

// Registration and declarations

absl::StatusOr<std::shared_ptr<Reducer>> Reducer::Register(std::shared_ptr<GroupClient> group,
                                                           const Registration& registration) {
  const std::string name = Clip(AsUtf8(registration.name), kMaxNameBytes - std::size("..."));
  v1::Operation operation;
  v1::Register& request = *operation.mutable_register_set();
  request.set_name(name);
  request.set_bucket_bytes(registration.bucket_bytes);
  if (registration.planner.empty() ||
      !request.mutable_planner()->ParseFromString(registration.planner)) {
    request.clear_planner();
  }
  GRADSYNC_ASSIGN_OR_RETURN(
      *request.mutable_parameters(),
      DescribeParameters(registration.parameters, registration.placement.backend,
                         registration.averaging, group->coordinator()->options().wire_dtype));
  GRADSYNC_ASSIGN_OR_RETURN(*request.mutable_buffers()->mutable_specs(),
                            Describe(registration.buffers));
  GRADSYNC_ASSIGN_OR_RETURN(const v1::Answer answer, group->Ask(std::move(operation)));

  std::shared_ptr<Reducer> reducer = OwnedByThisProcess(
      new Reducer(std::move(group), registration, name, answer.registered().set()));
  GRADSYNC_RETURN_IF_ERROR(reducer->DeclareBuffers(registration.buffers));
  reducer->declaration_.AgreeOnBuffers();
  GRADSYNC_RETURN_IF_ERROR(reducer->Adopt(answer.registered(), registration.placement));
  GRADSYNC_RETURN_IF_ERROR(reducer->transport_carrier_->Reserve());
  reducer->ResetBackward();
  reducer->launch_order_->Add(reducer->id_, reducer);
  return reducer;
}

Reducer::Reducer(std::shared_ptr<GroupClient> group, const Registration& registration,
                 const std::string& name, std::uint32_t id)
    : group_(std::move(group)),
      id_(id),
      process_groups_(registration.process_groups),
      launch_order_(registration.launch_order),
      withhold_(registration.withhold),
      non_finite_(*group_, name),
      fingerprints_(*group_, id) {
  if (group_->member() == 0) {
    summary_key_ = group_->coordinator()->summary().AddParameterSet(name, group_->size());
  }
}

Reducer::~Reducer() {
  non_finite_.SendRaisedFlags();
  group_->ReleaseSet(id_);
}

std::string Reducer::SavePlanner() const {
  return group_->coordinator()->vote().With([this](VoteRouter& router) {
    return router.SavePlanner(group_->handle(), id_).SerializeAsString();
  });
}

absl::Status Reducer::Adopt(const v1::Registered& registered, Placement placement) {
  std::unique_ptr<GroupTransport> connected;
  if (transport_ == nullptr || transport_->placement() != placement) {
    std::shared_ptr<ProcessGroup> process_group;
    if (process_groups_) {
      GRADSYNC_ASSIGN_OR_RETURN(process_group, process_groups_(placement));
    }
    GRADSYNC_ASSIGN_OR_RETURN(
        connected, GroupTransport::Connect(*group_, placement, std::move(process_group)));
    if (placement.backend != Backend::kCpu) TimeOnGpu(*group_->coordinator(), placement.device);
  }
  GroupTransport& transport = connected != nullptr ? *connected : *transport_;
  const std::size_t count = registered.parameters().specs_size();
  GRADSYNC_ASSIGN_OR_RETURN(NonFiniteFlags flags, transport.NewNonFiniteFlags(count));

  declaration_.AgreeOnParameters(registered.parameters(), placement);
  const v1::Parameters& parameters = declaration_.agreed();
  transport_carrier_ = std::make_unique<TransportCarrier>(transport, parameters,
                                                          non_finite_.tracker(), registered.plan());
  non_finite_.Declare(parameters, std::move(flags));
  // The old transport goes last, after the slots and flags that it made.
  if (connected != nullptr) transport_ = std::move(connected);

  // Unless it was restored, a declaration's first plan defers every bucket, so this queue is empty.
  // That suits a hook too, whose plan is renumbered only at the end of the step.
  queue_ = BucketQueue(registered.plan(), count);
  if (hook_carrier_ != nullptr) hook_carrier_->NoteRedeclaration();
  group_->coordinator()->summary().Declare(summary_key_, parameters);
  return absl::OkStatus();
}

absl::Status Reducer::DeclareParameters(std::span<const NamedTensor> parameters,
                                        Placement placement, const v1::Averaging& averaging) {
  GRADSYNC_ASSIGN_OR_RETURN(v1::Parameters described,
                            DescribeParameters(parameters, placement.backend, averaging,
                                               group_->coordinator()->options().wire_dtype));
  GRADSYNC_RETURN_IF_ERROR(declaration_.DeclareParameters(std::move(described), placement));
  AbandonBackward();
  return absl::OkStatus();
}

void Reducer::SetHook(std::shared_ptr<HookCarrier> hook) {
  hook_carrier_ = std::move(hook);
  hook_carrier_->NoteRedeclaration();
}

absl::Status Reducer::Broadcast(std::span<const NamedTensor> state, Placement placement, int root,
                                Stream stream) {
  if (placement != transport_->placement()) {
    return absl::UnimplementedError("the model changed device and has taken no step since");
  }
  const ScopedWait wait(transport_->activity(), group_->WaitFor("the broadcast of a model"),
                        stream);
  GRADSYNC_RETURN_IF_ERROR(CompareState(*group_, state, declaration_.agreed()));
  if (group_->size() == 1) return absl::OkStatus();
  GRADSYNC_RETURN_IF_ERROR(transport_->Broadcast(ViewsOf(state), root, stream));
  return transport_->Confirm();
}

bool Reducer::ClaimFingerprint() {
  return !in_backward_ && fingerprints_.Claim() && !declaration_.has_changed_parameters();
}

// During backward

void Reducer::BeginBackward() {
  non_finite_.SendRaisedFlags();
  in_backward_ = true;
  backward_began_ = Clock::now();
}

absl::Status Reducer::AllowLaunch() {
  // The indices of changed parameters mean nothing to the agreed plan.
  if (declaration_.has_changed_parameters()) return absl::OkStatus();
  const auto lock = launch_order_->Lock();
  GRADSYNC_ASSIGN_OR_RETURN(may_launch_, carrier().CanOverlap());
  if (needs_order()) launch_order_->Reach(id_);
  return LaunchReady();
}

absl::Status Reducer::MarkReady(std::size_t index, Gradient gradient, Stream stream) {
  // Another set's thread may be launching this set's buckets.
  const auto lock =
      needs_order() ? launch_order_->Lock() : std::unique_lock<std::recursive_mutex>();
  const bool is_dense = gradient.form == Gradient::Form::kDense;
  SetGradient(index, std::move(gradient));
  backward_.AddProducer(stream);
  const bool is_first = backward_.Arrive(index);
  if (uses_hook()) {
    // A hook's bucket waits for such a gradient until backward ends, when its form is known.
    if (!is_dense) return absl::OkStatus();
    if (!is_first || backward_.producers().size() > 1) {
      hook_carrier_->StopOverlapping();
      may_launch_ = false;
    }
    // Its buckets then never count as ready, so the schedule puts them after the script's calls.
    if (!hook_carrier_->overlaps()) return absl::OkStatus();
  }
  if (!is_first || declaration_.has_changed_parameters()) return absl::OkStatus();
  queue_.Arrive(index, needs_order() ? launch_order_->CountGradient() : Progress());
  return LaunchReady();
}

void Reducer::SetGradient(std::size_t index, Gradient gradient) {
  backward_.gradient(index) = std::move(gradient);
  if (IsLaunched(index)) backward_.MarkLate(index);
}

bool Reducer::IsLaunched(std::size_t index) const {
  return !declaration_.has_changed_parameters() && queue_.IsLaunched(index);
}

void Reducer::AbandonBackward() {
  ResetBackward();
  MarkLaunchedAsLate();
}

BucketCarrier& Reducer::carrier() {
  if (uses_hook()) return *hook_carrier_;
  return *transport_carrier_;
}

BucketSources Reducer::Sources() const {
  // After a change of parameters, the old plan's buckets are still launched, filled with zeros,
  // because a member that has not changed may have launched them already.
  const bool is_zeros = backward_.role() != Role::kStep || declaration_.has_changed_parameters();
  const auto locate = [this, is_zeros](std::size_t index) -> auto& {
    return is_zeros ? NoMemory() : backward_.Contribution(index);
  };
  return {locate, backward_.producers(), is_zeros};
}

absl::StatusOr<bool> Reducer::CanBeScheduled() {
  if (!uses_hook()) return needs_order();
  if (declaration_.has_changed_parameters() || !hook_carrier_->uses_own_group()) return false;
  return hook_carrier_->PrecedesReport();
}

absl::Status Reducer::NoteEarlyLaunch() {
  if (declaration_.has_changed_parameters()) return absl::OkStatus();
  std::vector<std::uint32_t> missing;
  for (const std::uint32_t index :
       carrier().plan().buckets(static_cast<int>(queue_.launched())).parameters()) {
    // A hook reads the gradients itself, and may not wait for the stream that computes them.
    if (uses_hook() && !hook_carrier_->overlaps()) backward_.MarkLate(index);
    if (uses_hook() || backward_.Contribution(index).data != nullptr) continue;
    SetBit(withheld_, index);
    missing.push_back(index);
  }
  const bool must_move = declaration_.agreed().averaging().in_place() && withhold_;
  return must_move ? withhold_(missing) : absl::OkStatus();
}

absl::Status Reducer::LaunchNext() {
  if (!has_ended_ && !queue_.next_is_ready()) GRADSYNC_RETURN_IF_ERROR(NoteEarlyLaunch());
  GRADSYNC_RETURN_IF_ERROR(carrier().Launch(queue_.launched(), Sources()));
  queue_.CountLaunch();
  return absl::OkStatus();
}

absl::Status Reducer::LaunchReady() {
  if (needs_order()) return launch_order_->LaunchReady();
  while (is_next_ready()) GRADSYNC_RETURN_IF_ERROR(LaunchNext());
  return absl::OkStatus();
}

void Reducer::MarkLaunchedAsLate() {
  for (std::size_t index = 0; queue_.launched() > 0 && index < backward_.size(); ++index) {
    if (IsLaunched(index) && !TestBit(withheld_, index)) backward_.MarkLate(index);
  }
}

void Reducer::ResetBackward() {
  backward_.Reset(declaration_.latest().specs_size());
  queue_.ForgetArrivals();
  non_finite_.tracker().NextMark();
  in_backward_ = false;
  has_ended_ = false;
  may_launch_ = false;
}

// The step

void Reducer::EndBackward(Role role, Stream stream) {
  if (std::exchange(has_ended_, true)) return;
  if (!in_backward_) BeginBackward();
  backward_.set_role(role);
  backward_ended_ = Clock::now();
  // A skipping rank must contribute zeros. Buckets that it has already launched hold real
  // gradients, so they must be reduced again.
  if (role == Role::kSkip) MarkLaunchedAsLate();
  backward_.AddProducer(stream);
}

absl::Status Reducer::LaunchHookBeforeReport() {
  if (!uses_hook() || declaration_.has_changed_parameters()) return absl::OkStatus();
  GRADSYNC_ASSIGN_OR_RETURN(const bool precedes_report, hook_carrier_->PrecedesReport());
  if (!precedes_report) return absl::OkStatus();
  while (queue_.has_next()) GRADSYNC_RETURN_IF_ERROR(LaunchNext());
  return hook_carrier_->AwaitIdle();
}

void Reducer::Follow(Stream stream) {
  has_ended_ = true;
  backward_.set_role(Role::kFollow);
  backward_.AddProducer(stream);
  backward_began_ = backward_ended_ = Clock::now();
}

v1::SetReport Reducer::Report() {
  v1::SetReport report = backward_.Report();
  report.set_set(id_);
  report.set_plan_version(transport_carrier_->plan().version());
  declaration_.AddChanges(report);
  fingerprints_.AddTo(report);
  frozen_ = report.frozen();
  KeepBits(withheld_, report.late());
  report.set_withheld(withheld_);

  if (declaration_.latest_placement() == declaration_.agreed_placement()) {
    report.mutable_route()->set_process_group(AsUtf8(route().process_group));
    report.mutable_route()->set_shared_memory(route().shared_memory);
    report.mutable_route()->set_gloo(route().gloo);
    report.mutable_route()->set_obstacle(AsUtf8(route().obstacle));
  }
  if (steps_ == 0 || report.has_parameters() || verdict_.wants_arrival_order()) {
    const auto order = backward_.arrival_order();
    report.mutable_arrival_order()->Add(order.begin(), order.end());
  }
  if (!uses_hook()) {  // The coordinator does not know a hook's buckets.
    for (const Clock::time_point ready : queue_.ReadyTimes(backward_ended_)) {
      report.add_bucket_ready_us(Microseconds(ready - backward_began_));
    }
  }
  return report;
}

absl::Status Reducer::LaunchRest() {
  while (!uses_hook() && queue_.has_next()) GRADSYNC_RETURN_IF_ERROR(LaunchNext());
  return absl::OkStatus();
}

absl::Status Reducer::Discard(Stream stream) {
  GRADSYNC_RETURN_IF_ERROR(LaunchRest());
  queue_.EndStep();
  withheld_.clear();
  return transport_carrier_->Discard(stream);
}

absl::Status Reducer::Accept(v1::SetVerdict verdict, Stream stream) {
  verdict_ = std::move(verdict);
  GRADSYNC_RETURN_IF_ERROR(LaunchRest());
  if (backward_.role() == Role::kFollow) {
    if (!declaration_.has_changed_parameters() && !declaration_.has_changed_buffers()) {
      return absl::OkStatus();
    }
    return absl::FailedPreconditionError(
        "this rank's model changed after its last step, so it cannot follow the others' steps");
  }
  declaration_.AgreeOnBuffers();
  if (!verdict_.has_redeclared()) return absl::OkStatus();
  GRADSYNC_RETURN_IF_ERROR(Discard(stream));
  return Adopt(verdict_.redeclared(), declaration_.latest_placement());
}

absl::Status Reducer::Complete(Stream stream) {
  const std::string dense = DenseResults(verdict_);
  CheckUnpackedGradients(dense);
  const GradientLocator destinations = [this](std::size_t index) -> auto& {
    return backward_.gradient(index).memory;
  };
  GRADSYNC_ASSIGN_OR_RETURN(
      auto traces,
      transport_carrier_->Finish(verdict_, dense, withheld_, Sources(), destinations, stream));
  launched_before_report_ = queue_.launched();
  queue_.EndStep();
  withheld_.clear();

  if (group_->size() > 1) {
    const auto root = static_cast<int>(verdict_.buffer_root());
    GRADSYNC_RETURN_IF_ERROR(transport_->Broadcast(declaration_.buffers(), root, stream));
  }
  GRADSYNC_RETURN_IF_ERROR(GatherSparse(stream));
  GRADSYNC_RETURN_IF_ERROR(transport_->Confirm());

  GRADSYNC_RETURN_IF_ERROR(
      non_finite_.EndStep(steps_++, backward_.arrival_order(), backward_.role() == Role::kFollow,
                          [this](bool own) { return transport_->AnyMember(own); }));
  fingerprints_.EndStep(verdict_);
  group_->coordinator()->summary().AddStep(summary_key_, verdict_.used(), frozen_);
  trace_ = {backward_began_, backward_ended_, std::move(traces)};

  if (verdict_.has_next_plan()) {
    transport_carrier_->Replan(verdict_.next_plan());
    queue_ = BucketQueue(verdict_.next_plan(), backward_.size());
    GRADSYNC_RETURN_IF_ERROR(transport_carrier_->Reserve());
  }
  ResetBackward();
  return absl::OkStatus();
}

absl::Status Reducer::GatherSparse(Stream stream) {
  for (const v1::SparseExchange& exchange : verdict_.sparse()) {
    const auto index = static_cast<int>(exchange.parameter());
    GRADSYNC_RETURN_IF_ERROR(GatherRows(*transport_, declaration_.agreed().specs(index), exchange,
                                        group_->member(), backward_.gradient(index).rows, stream));
  }
  return absl::OkStatus();
}

// Packing looks for NaN and infinity, but it sees neither a hook's gradients nor sparse rows.
void Reducer::CheckUnpackedGradients(const std::string& dense_results) {
  NonFiniteTracker& tracker = non_finite_.tracker();
  if (transport_->placement().backend != Backend::kCpu || !tracker.is_on() ||
      backward_.role() != Role::kStep) {
    return;
  }
  const Specs& specs = declaration_.agreed().specs();
  if (uses_hook()) {
    ForEachBit(dense_results, [&](std::size_t index) {
      const v1::TensorSpec& spec = specs[static_cast<int>(index)];
      if (!IsDenseFinite(spec, backward_.Contribution(index))) tracker.Raise(index);
    });
  }
  for (const v1::SparseExchange& exchange : verdict_.sparse()) {
    const auto index = static_cast<int>(exchange.parameter());
    if (!AreRowsFinite(specs[index], backward_.gradient(index).rows)) tracker.Raise(index);
  }
}

absl::Status Reducer::FinishHook(Role role) {
  if (!uses_hook()) return absl::OkStatus();
  const auto share_first = [this](std::string value) -> absl::StatusOr<std::string> {
    GRADSYNC_ASSIGN_OR_RETURN(const v1::Exchanged shared,
                              group_->Exchange(group_->member() == 0 ? std::move(value) : ""));
    return shared.runs(0).value();
  };
  absl::Status status = hook_carrier_->Finish({.parameters = declaration_.agreed(),
                                               .verdict = verdict_,
                                               .results = DenseResults(verdict_),
                                               .launched = launched_before_report_,
                                               .is_zeros = role != Role::kStep,
                                               .member = group_->member(),
                                               .group_size = group_->size(),
                                               .share_first = share_first});
  // Even if the hook failed on this rank, its next step must launch the same buckets as the others.
  if (hook_carrier_->has_current_plan())
    queue_ = BucketQueue(hook_carrier_->plan(), backward_.size());
  return status;
}

}  // namespace gradsync::internal
