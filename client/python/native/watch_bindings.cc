// Binds the reports of watch.proto. _native.pyi gives their signatures.
#include <nanobind/stl/string_view.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "client/control/group_client.h"
#include "client/observe/non_finite_guard.h"
#include "client/observe/watched_model.h"
#include "client/python/native/bindings.h"
#include "client/python/native/tensor_arguments.h"
#include "common/bitmap.h"
#include "common/protocol.h"

namespace gradsync::internal {
namespace {

using ParameterIndices = std::vector<std::uint32_t>;
// A parameter's name, dtype and shape.
using PySpec = std::tuple<std::string, DType, Dims>;
// The projections and the norms of a fingerprint.
using PyRows = std::tuple<std::vector<double>, std::vector<double>>;

v1::Parameters ParametersOf(const std::vector<PySpec>& specs) {
  v1::Parameters parameters;
  for (const auto& [name, dtype, shape] : specs) {
    v1::TensorSpec& spec = *parameters.add_specs();
    spec.set_name(name);
    spec.set_dtype(static_cast<v1::DataType>(dtype));
    spec.mutable_shape()->mutable_sizes()->Add(shape.begin(), shape.end());
  }
  return parameters;
}

v1::Fingerprint FingerprintOfRows(nb::handle rows) {
  const auto [projections, norms] = nb::cast<PyRows>(rows);
  v1::Fingerprint fingerprint;
  fingerprint.mutable_projections()->Add(projections.begin(), projections.end());
  fingerprint.mutable_norms()->Add(norms.begin(), norms.end());
  return fingerprint;
}

// `given` is a Check of _watch/replica_checks.py, whose fields are read by name.
void SendReplicaCheck(GroupClient& group, nb::handle given) {
  v1::AttachRequest request;
  v1::ReplicaCheck& check = *request.mutable_replica_check();
  check.set_group(group.handle());
  check.set_likeness(nb::cast<v1::Likeness>(given.attr("likeness")));
  check.set_model(ClipName(nb::cast<std::string_view>(given.attr("model"))));
  *check.mutable_parameters() = ParametersOf(nb::cast<std::vector<PySpec>>(given.attr("specs")));
  check.set_round(nb::cast<std::uint64_t>(given.attr("round")));
  *check.mutable_values() = FingerprintOfRows(given.attr("values"));
  for (const std::uint32_t index : nb::cast<ParameterIndices>(given.attr("frozen"))) {
    SetBit(*check.mutable_values()->mutable_frozen(), index);
  }
  if (check.likeness() != v1::LIKENESS_REPLICAS) {
    *check.mutable_gradients() = FingerprintOfRows(given.attr("gradients"));
  }
  check.set_moment(nb::cast<std::uint64_t>(given.attr("moment")));
  check.set_may_be_split(nb::cast<bool>(given.attr("may_be_split")));
  check.set_call_site(ClipName(nb::cast<std::string_view>(given.attr("call_site"))));
  group.coordinator()->Offer(std::move(request));
}

// Ends the backward phase, and sends its record. watch.proto describes the arguments.
void SendBackwardRecord(GroupClient& group, bool like_ranks, std::uint64_t steps,
                        std::uint64_t synchronised, std::uint64_t unsynchronised,
                        const std::vector<v1::ModelRecord>& models, Address stream) {
  v1::AttachRequest request;
  v1::BackwardRecord& record = *request.mutable_backward_record();
  record.set_group(group.handle());
  record.set_like_ranks(like_ranks);
  record.set_steps(steps);
  record.set_synchronised(synchronised);
  record.set_unsynchronised(unsynchronised);
  for (const v1::ModelRecord& model : models) {
    if (record.models_size() < kMaxWatchedModels) *record.add_models() = model;
  }
  CoordinatorClient& client = *group.coordinator();
  const auto release = ReleaseIfOnGpu(client);
  client.activity().NoteWatchedSteps(steps);
  if (auto times = client.activity().EndBackward(std::nullopt, Pointer(stream))) {
    *record.mutable_times() = *std::move(times);
  }
  client.Offer(std::move(request));
}

// Returns only if the job's policy lets it go on.
void SendUnreducedUpdate(CoordinatorClient& client, std::string_view model,
                         const std::vector<std::string>& parameters, std::string_view call_site) {
  v1::AttachRequest request;
  v1::UnreducedUpdate& update = *request.mutable_unreduced_update();
  update.set_model(ClipName(model));
  update.mutable_parameters()->Add(parameters.begin(), parameters.end());
  update.set_call_site(ClipName(call_site));
  const v1::Action action = client.ActionFor(v1::FINDING_KIND_UNAVERAGED_GRADIENT);
  if (action == v1::ACTION_IGNORE || action == v1::ACTION_WARN) {
    client.Send(std::move(request));
  } else {
    Unlocked([&] { return client.RequestStop(std::move(request)); });
  }
}

// The live objects of the class `type`. The garbage collector's list of all objects also holds
// those that another thread has half built, so it must not outlive this call, which keeps the GIL.
nb::list InstancesOf(nb::handle type) {
  nb::list instances;
  for (const nb::handle object : nb::module_::import_("gc").attr("get_objects")()) {
    if (PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0) {
      instances.append(object);
    }
  }
  return instances;
}

void BindWatchedModel(nb::module_& module) {
  nb::class_<v1::ModelRecord>(module, "ModelRecord").doc() = "What a backward did to one model.";
  nb::class_<v1::Contents>(module, "Contents").doc() = "The parameters that a collective moves.";
  nb::class_<WatchedModel>(module, "WatchedModel")
      .def("__init__",
           [](WatchedModel* self, const GroupClient& group, std::uint64_t id, std::string_view name,
              std::string_view framework, const std::vector<PySpec>& specs) {
             v1::WatchedModel declaration;
             declaration.set_id(id);
             declaration.set_name(ClipName(name));
             declaration.set_framework(ClipName(framework));
             *declaration.mutable_parameters() = ParametersOf(specs);
             new (self) WatchedModel(group, std::move(declaration));
           })
      .def("set_unwatched", &WatchedModel::SetUnwatched)
      .def("contents",
           [](const WatchedModel& self, const ParameterIndices& indices, bool gradients) {
             v1::Contents contents;
             contents.set_model(self.id());
             contents.mutable_parameters()->Add(indices.begin(), indices.end());
             contents.set_gradients(gradients);
             return contents;
           })
      .def("add_step", [](WatchedModel& self, const ParameterIndices& used,
                          const ParameterIndices& frozen) { return self.AddStep(used, frozen); })
      .def("note_non_finite",
           [](WatchedModel& self, const GroupClient& group, std::uint64_t step,
              const std::vector<std::string>& parameters, bool loss_scaled, bool may_have_spread) {
             return self.NoteNonFinite(group, step, parameters, loss_scaled, may_have_spread);
           })
      .def("stop_for_update", [](WatchedModel& self, const GroupClient& group, std::uint64_t step,
                                 std::uint64_t accumulated_steps, std::string_view parameter,
                                 v1::UpdateOutcome outcome) {
        v1::NonFiniteUpdate update;
        update.set_step(step);
        update.set_accumulated_steps(accumulated_steps);
        update.set_parameter(ClipName(parameter));
        update.set_outcome(outcome);
        Unlocked([&] { return self.StopForUpdate(group, std::move(update)); });
      });
}

}  // namespace

void BindWatch(nb::module_& module) {
  nb::enum_<v1::Likeness>(module, "Likeness")
      .value("REPLICAS", v1::LIKENESS_REPLICAS)
      .value("UNMANAGED", v1::LIKENESS_UNMANAGED)
      .value("UNSYNCED", v1::LIKENESS_UNSYNCED);
  BindWatchedModel(module);
  module.def("send_backward_record", &SendBackwardRecord);
  module.def("send_replica_check", &SendReplicaCheck);
  module.def("send_unreduced_update", &SendUnreducedUpdate);
  module.def("send_batch_digest",
             [](GroupClient& group, std::string_view model, std::uint64_t first,
                std::uint32_t count, std::uint64_t digest) {
               v1::AttachRequest request;
               v1::BatchDigest& batches = *request.mutable_batch_digest();
               batches.set_group(group.handle());
               batches.set_model(ClipName(model));
               batches.set_first(first);
               batches.set_count(count);
               batches.set_digest(digest);
               group.coordinator()->Offer(std::move(request));
             });
  module.def("send_repeated_order", [](CoordinatorClient& client, std::string_view call_site) {
    v1::AttachRequest request;
    request.mutable_repeated_order()->set_call_site(ClipName(call_site));
    client.Send(std::move(request));
  });
  module.def("non_finite_policy", [](const CoordinatorClient& client) {
    const v1::Action action = client.ActionFor(v1::FINDING_KIND_NON_FINITE);
    return std::tuple(action != v1::ACTION_IGNORE, GuardsUpdates(action));
  });
  module.def("checks_drift", [](const CoordinatorClient& client) {
    return client.ActionFor(v1::FINDING_KIND_REPLICA_DRIFT) != v1::ACTION_IGNORE;
  });
  module.def("instances_of", &InstancesOf);
}

}  // namespace gradsync::internal
