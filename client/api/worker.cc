// Implements the public C++ API (gradsync/worker.h) as a thin layer over client/reduce.
#include "gradsync/worker.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/reduce/collectives.h"
#include "client/reduce/host_checks.h"
#include "client/reduce/join.h"
#include "client/reduce/reducer.h"
#include "client/reduce/step.h"
#include "client/reduce/tensors.h"
#include "client/transport/host/fingerprint.h"
#include "common/bitmap.h"
#include "common/environment.h"
#include "common/mutex.h"
#include "common/status_macros.h"

namespace gradsync {
namespace {

using internal::Gradient;
using internal::GroupClient;
using internal::Reducer;
using internal::Role;

// A registered model. Its lists are sorted by name, as the reducer wants them.
struct RegisteredModel {
  std::shared_ptr<Reducer> reducer;
  std::vector<Parameter> parameters;
  std::vector<NamedTensor> state;  // Values and buffers.
  Placement placement;
};

// A worker's registered models, in all its groups. It does not keep them alive. Thread-safe.
class Registry {
 public:
  void Add(const std::shared_ptr<RegisteredModel>& model) {
    const MutexLock lock(mutex_);
    std::erase_if(models_, [](const auto& known) { return known.expired(); });
    models_.push_back(model);
  }

  // In the order of their registration.
  [[nodiscard]] std::vector<std::shared_ptr<RegisteredModel>> Live() const {
    std::vector<std::shared_ptr<RegisteredModel>> live;
    const MutexLock lock(mutex_);
    for (const auto& known : models_) {
      if (auto model = known.lock()) live.push_back(std::move(model));
    }
    return live;
  }

 private:
  mutable Mutex mutex_;
  std::vector<std::weak_ptr<RegisteredModel>> models_ ABSL_GUARDED_BY(mutex_);
};

// Each model has its own NCCL communicator, and all ranks must launch all NCCL work in one order.
// The C++ API is not told of forwards, so any backward may step any of the worker's models. The
// order during backward is therefore certain only if a single model uses NCCL.
bool MayOverlapBackward(const RegisteredModel& model, const Registry& registry) {
  const auto uses_nccl = [](const auto& live) { return live->placement.backend == Backend::kNccl; };
  return model.placement.backend != Backend::kNccl ||
         std::ranges::count_if(registry.Live(), uses_nccl) == 1;
}

void OfferFingerprint(const RegisteredModel& model) {
  if (model.placement.backend != Backend::kCpu || !model.reducer->ClaimFingerprint()) return;
  std::vector<NamedTensor> values;
  values.reserve(model.parameters.size());
  for (const Parameter& parameter : model.parameters) {
    values.push_back({parameter.name, parameter.value});
  }
  // Taking the fingerprint cannot fail, because registration has broadcast these same views.
  if (auto taken = internal::FingerprintOf(values, model.reducer->steps()); taken.ok()) {
    model.reducer->fingerprints().Offer(*std::move(taken));
  }
}

// gradsync cannot see a C++ trainer's optimizer, which may rightly skip a step that is not finite.
// So after such a step this reads the weights, and stops the job only if they are spoiled. It can
// read only host memory.
absl::Status StopIfSpoiled(const RegisteredModel& model) {
  internal::NonFiniteGuard& guard = model.reducer->non_finite();
  if (model.placement.backend != Backend::kCpu || !guard.guards_updates() || !guard.SuspectStep()) {
    return absl::OkStatus();
  }
  for (const Parameter& parameter : model.parameters) {
    GRADSYNC_ASSIGN_OR_RETURN(const auto values, internal::ElementSegment(parameter.value));
    if (IsDifferentiable(parameter.value.dtype) &&
        !internal::IsFiniteOnHost(parameter.value.dtype, values)) {
      return guard.StopForUpdate(parameter.name, v1::UPDATE_OUTCOME_APPLIED);
    }
  }
  return absl::OkStatus();
}

absl::Status ValidateGradient(const Parameter& parameter) {
  const std::string what = absl::StrCat("the gradient of \"", parameter.name, "\"");
  if (parameter.gradient.shape != parameter.value.shape) {
    return absl::InvalidArgumentError(what + " is not shaped like its value");
  }
  if (!IsDifferentiable(parameter.gradient.dtype)) {
    return absl::InvalidArgumentError(what + " is neither floating-point nor complex");
  }
  return internal::Validate(parameter.gradient, what);
}

class ParameterSetImpl final : public ParameterSet {
 public:
  ParameterSetImpl(std::shared_ptr<RegisteredModel> model, std::vector<std::size_t> sorted_index,
                   std::shared_ptr<Registry> registry)
      : model_(std::move(model)),
        reducer_(*model_->reducer),
        sorted_index_(std::move(sorted_index)),
        registry_(std::move(registry)) {}

  absl::Status MarkReady(std::size_t index, Stream stream) override {
    if (index >= sorted_index_.size()) {
      return absl::InvalidArgumentError(
          absl::StrCat("parameter ", index, " is not in a set of ", sorted_index_.size()));
    }
    GRADSYNC_RETURN_IF_ERROR(reducer_.group().coordinator()->status());
    if (!reducer_.in_backward()) {
      GRADSYNC_RETURN_IF_ERROR(StopIfSpoiled(*model_));
      reducer_.BeginBackward();
      reducer_.group().coordinator()->activity().Enter(v1::PHASE_BACKWARD, stream);
      if (MayOverlapBackward(*model_, *registry_)) {
        GRADSYNC_RETURN_IF_ERROR(reducer_.AllowLaunch());
      }
    }
    const std::size_t sorted = sorted_index_[index];
    return reducer_.MarkReady(
        sorted, {.form = Gradient::Form::kDense, .memory = MemoryOf(sorted), .used = true}, stream);
  }

  absl::Status FinishStep(Stream stream) override { return Finish(Role::kStep, stream); }

  absl::Status SkipStep(Stream stream) override {
    reducer_.AbandonBackward();
    return Finish(Role::kSkip, stream);
  }

  [[nodiscard]] bool WasUsed(std::size_t index) const override {
    return index < sorted_index_.size() && TestBit(reducer_.verdict().used(), sorted_index_[index]);
  }

 private:
  [[nodiscard]] internal::GradientMemory MemoryOf(std::size_t sorted) const {
    const TensorView& gradient = model_->parameters[sorted].gradient;
    return {gradient.data, gradient.strides};
  }

  absl::Status Finish(Role role, Stream stream) {
    const internal::Participant participant{model_->reducer, role, stream};
    return internal::Step::Take({&participant, 1}, [&](std::size_t /*position*/) {
      if (!reducer_.verdict().sparse().empty()) {
        return absl::UnimplementedError("another rank has sparse gradients; this client has none");
      }
      const std::string results = internal::DenseResults(reducer_.verdict());
      for (const std::size_t sorted : reducer_.backward().WithoutDenseGradient(results)) {
        reducer_.SetGradient(sorted, {.memory = MemoryOf(sorted)});
      }
      return absl::OkStatus();
    });
  }

  const std::shared_ptr<RegisteredModel> model_;
  Reducer& reducer_;
  const std::vector<std::size_t> sorted_index_;  // The reducer's index for each of the caller's.
  const std::shared_ptr<Registry> registry_;
};

class GroupImpl final : public Group {
 public:
  GroupImpl(const std::shared_ptr<GroupClient>& group, std::shared_ptr<Registry> registry)
      : group_(group), collectives_(group), registry_(std::move(registry)) {}

  [[nodiscard]] int member() const override { return group_->member(); }
  [[nodiscard]] int size() const override { return group_->size(); }

  absl::StatusOr<std::unique_ptr<ParameterSet>> Register(Model model, Stream stream) override {
    if (model.parameters.empty()) return absl::InvalidArgumentError("the model has no parameters");
    std::vector<std::size_t> order(model.parameters.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](std::size_t i) -> auto& { return model.parameters[i].name; });
    std::ranges::sort(model.buffers, {}, &NamedTensor::name);

    Reducer::Registration registration{.name = model.name,
                                       .buffers = model.buffers,
                                       .placement = model.placement,
                                       .bucket_bytes = model.bucket_bytes};
    const auto registered = std::make_shared<RegisteredModel>(
        RegisteredModel{.state = model.buffers, .placement = model.placement});
    std::vector<std::size_t> sorted_index(order.size());
    for (const std::size_t index : order) {
      const Parameter& parameter = model.parameters[index];
      GRADSYNC_RETURN_IF_ERROR(ValidateGradient(parameter));
      sorted_index[index] = registered->parameters.size();
      registration.parameters.push_back({parameter.name, parameter.gradient});
      registered->parameters.push_back(parameter);
      registered->state.push_back({parameter.name, parameter.value});
    }
    std::ranges::sort(registered->state, {}, &NamedTensor::name);
    GRADSYNC_RETURN_IF_ERROR(internal::Describe(registered->state).status());

    GRADSYNC_ASSIGN_OR_RETURN(registered->reducer, Reducer::Register(group_, registration));
    GRADSYNC_RETURN_IF_ERROR(ShareState(*registered, 0, stream));
    registered->reducer->non_finite().SetLossScaled(model.loss_scaled);
    registry_->Add(registered);
    return std::make_unique<ParameterSetImpl>(registered, std::move(sorted_index), registry_);
  }

  absl::Status Join(Stream stream) override {
    const auto reducers = [this] {
      std::vector<std::shared_ptr<Reducer>> own;
      for (const auto& model : Models()) own.push_back(model->reducer);
      return own;
    };
    GRADSYNC_ASSIGN_OR_RETURN(
        const int last,
        internal::FollowToTheEnd(*group_, {.stream = stream, .before_step = reducers}, 0));
    for (const auto& model : Models()) {
      GRADSYNC_RETURN_IF_ERROR(ShareState(*model, last, stream));
    }
    return absl::OkStatus();
  }

  absl::Status Barrier() override { return collectives_.Barrier(); }

  absl::Status Broadcast(const TensorView& tensor, int root, Placement placement,
                         Stream stream) override {
    return collectives_.Broadcast(tensor, root, placement, stream);
  }

  absl::Status AllReduce(const TensorView& tensor, Reduction reduction, Placement placement,
                         Stream stream) override {
    return collectives_.AllReduce(tensor, reduction, placement, stream);
  }

  absl::Status Gather(const TensorView& tensor, const Allocator& allocate, Placement placement,
                      Stream stream) override {
    return collectives_.Gather(tensor, allocate, placement, stream);
  }

 private:
  // The models that are registered in this group.
  [[nodiscard]] std::vector<std::shared_ptr<RegisteredModel>> Models() const {
    auto models = registry_->Live();
    std::erase_if(models,
                  [&](const auto& model) { return &model->reducer->group() != group_.get(); });
    return models;
  }

  static absl::Status ShareState(const RegisteredModel& model, int root, Stream stream) {
    return model.reducer->Broadcast(model.state, model.placement, root, stream);
  }

  const std::shared_ptr<GroupClient> group_;
  internal::Collectives collectives_;
  const std::shared_ptr<Registry> registry_;
};

class WorkerImpl final : public Worker {
 public:
  explicit WorkerImpl(std::shared_ptr<internal::CoordinatorClient> coordinator)
      : coordinator_(std::move(coordinator)) {}

  ~WorkerImpl() override { coordinator_->Close(); }

  absl::Status OpenWorld() {
    std::vector<int> ranks(coordinator_->options().world_size);
    std::iota(ranks.begin(), ranks.end(), 0);
    GRADSYNC_ASSIGN_OR_RETURN(world_, NewGroup("world", std::move(ranks)));
    return absl::OkStatus();
  }

  [[nodiscard]] Group& world() override { return *world_; }

  absl::StatusOr<std::unique_ptr<Group>> NewGroup(std::string name,
                                                  std::vector<int> ranks) override {
    GRADSYNC_ASSIGN_OR_RETURN(const auto group,
                              GroupClient::Open(coordinator_, std::move(name), std::move(ranks),
                                                coordinator_->options().timeout));
    return std::make_unique<GroupImpl>(group, registry_);
  }

  void Enter(Phase phase, Stream stream) override {
    constexpr std::array kPhases = {v1::PHASE_OTHER, v1::PHASE_FORWARD, v1::PHASE_BACKWARD,
                                    v1::PHASE_OPTIMIZER};
    coordinator_->activity().Enter(kPhases.at(static_cast<std::size_t>(phase)), stream);
    if (phase != Phase::kForward) return;
    for (const auto& model : registry_->Live()) OfferFingerprint(*model);
  }

  void Leave(std::string_view error) override { coordinator_->Close(error); }

 private:
  const std::shared_ptr<internal::CoordinatorClient> coordinator_;
  const std::shared_ptr<Registry> registry_ = std::make_shared<Registry>();
  std::unique_ptr<Group> world_;
};

}  // namespace

absl::StatusOr<std::vector<Group::Gathered>> Group::Gather(const TensorView& tensor) {
  std::vector<Gathered> gathered(size());
  GRADSYNC_RETURN_IF_ERROR(Gather(tensor, [&](int from, const Dims& shape, std::size_t bytes) {
    gathered[from] = {shape, std::vector<std::byte>(bytes)};
    return gathered[from].bytes.data();
  }));
  return gathered;
}

absl::StatusOr<std::unique_ptr<Worker>> Worker::Connect(const WorkerOptions& options) {
  const internal::Embedding embedding{
      .dial = internal::DialCoordinator,
      .one_node = Setting("LOCAL_WORLD_SIZE") == absl::StrCat(options.world_size)};
  GRADSYNC_ASSIGN_OR_RETURN(auto coordinator,
                            internal::CoordinatorClient::ForRank(options, embedding));
  auto worker = std::make_unique<WorkerImpl>(std::move(coordinator));
  GRADSYNC_RETURN_IF_ERROR(worker->OpenWorld());
  return worker;
}

}  // namespace gradsync
