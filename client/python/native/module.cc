// gradsync._native: the client's internals for the PyTorch glue. _native.pyi describes it.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include <cstdint>
#include <optional>
#include <tuple>
#include <utility>

#include "client/python/native/bindings.h"
#include "client/python/native/lent_memory.h"
#include "client/reduce/reducer.h"
#include "client/reduce/step.h"
#include "common/bitmap.h"
#include "common/text.h"

namespace nanobind::detail {
template <>
struct type_caster<gradsync::Dims> : list_caster<gradsync::Dims, std::int64_t> {};
}  // namespace nanobind::detail

namespace gradsync::internal {
namespace {

using PyTensor = std::tuple<std::string, Address, DType, Dims, Dims>;
using Numbers = std::vector<double>;
using PyPlacement = std::tuple<Backend, int>;

Placement PlacementOf(const PyPlacement& placement) {
  return {std::get<0>(placement), std::get<1>(placement)};
}

v1::Averaging AveragingOf(nb::handle given) {
  constexpr std::size_t kMaxHookNameBytes = 200;
  v1::Averaging averaging;
  averaging.set_hook(Clip(nb::cast<std::string>(given.attr("hook")), kMaxHookNameBytes));
  averaging.set_in_place(nb::cast<bool>(given.attr("in_place")));
  if (const auto wire = nb::cast<std::optional<DType>>(given.attr("wire_dtype"))) {
    averaging.set_wire_dtype(static_cast<v1::DataType>(*wire));
  }
  return averaging;
}

v1::Fingerprint FingerprintFrom(const Numbers& projections, const Numbers& norms,
                                nb::handle context) {
  v1::Fingerprint fingerprint;
  fingerprint.mutable_projections()->Add(projections.begin(), projections.end());
  fingerprint.mutable_norms()->Add(norms.begin(), norms.end());
  fingerprint.set_steps(nb::cast<std::uint64_t>(context.attr("steps")));
  for (const double rate : nb::cast<Numbers>(context.attr("learning_rates"))) {
    fingerprint.add_learning_rates(rate);
  }
  for (const nb::handle index : context.attr("frozen")) {
    SetBit(*fingerprint.mutable_frozen(), nb::cast<std::size_t>(index));
  }
  fingerprint.set_unsynced_updates(nb::cast<std::uint64_t>(context.attr("unsynced_updates")));
  fingerprint.set_bypassed_updates(nb::cast<std::uint64_t>(context.attr("bypassed_updates")));
  fingerprint.set_bypass_site(nb::cast<std::string>(context.attr("bypass_site")));
  fingerprint.set_between_steps(nb::cast<bool>(context.attr("between_steps")));
  return fingerprint;
}

std::vector<std::size_t> IndicesIn(const std::string& bitmap) {
  std::vector<std::size_t> indices;
  ForEachBit(bitmap, [&](std::size_t index) { indices.push_back(index); });
  return indices;
}

std::vector<NamedTensor> TensorsOf(const std::vector<PyTensor>& given) {
  std::vector<NamedTensor> tensors;
  tensors.reserve(given.size());
  for (const auto& [name, address, dtype, shape, strides] : given) {
    tensors.push_back({name, {Pointer(address), dtype, shape, strides}});
  }
  return tensors;
}

Gradient DenseGradient(Address address, Dims strides, bool used, bool frozen) {
  return {.form = Gradient::Form::kDense,
          .memory = {Pointer(address), std::move(strides)},
          .used = used,
          .frozen = frozen};
}

void BindValues(nb::module_& module) {
  nb::enum_<DType> dtypes(module, "DType");
  for (int value = 1; SizeOf(static_cast<DType>(value)) > 0; ++value) {
    dtypes.value(NameOf(static_cast<DType>(value)).data(),  // NOLINT: names are literals.
                 static_cast<DType>(value));
  }
  nb::enum_<Backend>(module, "Backend")
      .value("CPU", Backend::kCpu)
      .value("NCCL", Backend::kNccl)
      .value("STAGED", Backend::kStaged);
  nb::enum_<Role>(module, "Role").value("STEP", Role::kStep).value("SKIP", Role::kSkip);
  nb::enum_<v1::UpdateOutcome>(module, "UpdateOutcome")
      .value("PREVENTED", v1::UPDATE_OUTCOME_PREVENTED)
      .value("UNDONE", v1::UPDATE_OUTCOME_UNDONE)
      .value("APPLIED", v1::UPDATE_OUTCOME_APPLIED);
}

// Times are in seconds from the start of backward.
nb::tuple TraceOf(const Reducer& reducer) {
  const StepTrace& trace = reducer.last_trace();
  const auto since = [&](Clock::time_point time) {
    return std::chrono::duration<double>(time - trace.backward_began).count();
  };
  nb::list buckets;
  for (const auto& [bytes, launched, arrived] : trace.buckets) {
    buckets.append(nb::make_tuple(bytes, since(launched),
                                  arrived ? std::optional(since(*arrived)) : std::nullopt));
  }
  return nb::make_tuple(since(trace.backward_ended), buckets);
}

nb::list SparseExchangesOf(const Reducer& reducer) {
  nb::list exchanges;
  for (const v1::SparseExchange& exchange : reducer.verdict().sparse()) {
    std::uint64_t rows = 0;
    for (const std::uint64_t count : exchange.rows()) rows += count;
    exchanges.append(nb::make_tuple(exchange.parameter(), exchange.sparse_dims(), rows));
  }
  return exchanges;
}

nb::list LayoutsOf(const Reducer& reducer) {
  nb::list layouts;
  for (const BucketLayout& layout : reducer.Layouts()) {
    nb::list places;
    for (const auto& [parameter, offset, strides] : layout.places) {
      places.append(nb::make_tuple(parameter, offset, strides));
    }
    layouts.append(nb::make_tuple(layout.count, places));
  }
  return layouts;
}

void BindReducer(nb::module_& module) {
  nb::class_<Reducer>(module, "Reducer")
      .def_static(
          "register",
          [](const std::shared_ptr<GroupClient>& group, std::string name,
             const std::vector<PyTensor>& parameters, const std::vector<PyTensor>& buffers,
             const PyPlacement& placement, std::uint64_t bucket_bytes, nb::handle averaging) {
            const Reducer::Declaration declaration{std::move(name),    TensorsOf(parameters),
                                                   TensorsOf(buffers), PlacementOf(placement),
                                                   bucket_bytes,       AveragingOf(averaging)};
            return Unlocked([&] { return Reducer::Register(group, declaration); });
          })
      .def("declare_parameters",
           [](Reducer& self, const std::vector<PyTensor>& tensors, const PyPlacement& placement,
              nb::handle averaging) {
             Check(self.DeclareParameters(TensorsOf(tensors), PlacementOf(placement),
                                          AveragingOf(averaging)));
           })
      .def("declare_buffers",
           [](Reducer& self, const std::vector<PyTensor>& tensors) {
             Check(self.DeclareBuffers(TensorsOf(tensors)));
           })
      .def("broadcast",
           [](Reducer& self, const std::vector<PyTensor>& state, const PyPlacement& placement,
              int root, Address stream) {
             Unlocked([&] {
               return self.Broadcast(TensorsOf(state), PlacementOf(placement), root,
                                     Pointer(stream));
             });
           })
      .def("set_loss_scaled", &Reducer::SetLossScaled)
      .def("set_leave_divisor", &Reducer::SetLeaveDivisor)
      .def("layouts", &LayoutsOf)
      .def("lend",
           [](Reducer& self, std::size_t position, nb::object owner, Address address,
              std::int64_t bytes) {
             self.Lend(position, LentMemory::Of(std::move(owner), address, bytes));
           })
      .def("take", &Reducer::Take, nb::call_guard<nb::gil_scoped_release>())
      .def("has_left", &Reducer::HasLeft)
      .def("claim_fingerprint", &Reducer::ClaimFingerprint)
      .def("set_fingerprint",
           [](Reducer& self, const Numbers& projections, const Numbers& norms, nb::handle context) {
             self.SetFingerprint(FingerprintFrom(projections, norms, context));
           })
      .def("note_bypassed_update", &Reducer::NoteBypassedUpdate)
      .def("non_finite_step", &Reducer::NonFiniteStep)
      .def("note_non_finite_step", &Reducer::NoteNonFiniteStep)
      .def("forget_non_finite_step", &Reducer::ForgetNonFiniteStep)
      .def("stop_for_update",
           [](Reducer& self, const std::string& parameter, v1::UpdateOutcome outcome) {
             Unlocked([&] { return self.StopForUpdate(parameter, outcome); });
           })
      .def_prop_ro("guards_updates", &Reducer::guards_updates)
      .def("begin_backward", &Reducer::BeginBackward)
      .def("abandon_backward", &Reducer::AbandonBackward)
      .def("allow_launch", [](Reducer& self) { Unlocked([&] { return self.AllowLaunch(); }); })
      .def("hold", &Reducer::Hold)
      .def("set_dense",
           [](Reducer& self, std::size_t index, Address address, Dims strides, bool used,
              bool frozen) {
             self.SetGradient(index, DenseGradient(address, std::move(strides), used, frozen));
           })
      .def("set_rows",
           [](Reducer& self, std::size_t index, std::int64_t count, int sparse_dims,
              Address coordinates, Address values, bool used, bool frozen) {
             self.SetGradient(index,
                              {.form = Gradient::Form::kRows,
                               .rows = {count, sparse_dims, Pointer(coordinates), Pointer(values)},
                               .used = used,
                               .frozen = frozen});
           })
      .def("receive_dense",
           [](Reducer& self, std::size_t index, Address address, Dims strides) {
             self.SetGradient(index, {.memory = {Pointer(address), std::move(strides)}});
           })
      .def("receive_rows",
           [](Reducer& self, std::size_t index, Address coordinates, Address values) {
             self.ReceiveRows(index, Pointer(coordinates), Pointer(values));
           })
      .def("missing_memory", &Reducer::MissingMemory)
      .def("dense_results", [](const Reducer& self) { return IndicesIn(self.DenseResults()); })
      .def("late", [](const Reducer& self) { return IndicesIn(self.verdict().late()); })
      .def("sparse_exchanges", &SparseExchangesOf)
      .def_prop_ro("divisor", [](const Reducer& self) { return self.verdict().divisor(); })
      .def_prop_ro("is_direct", &Reducer::is_direct)
      .def_prop_ro("has_changes", &Reducer::has_changes)
      .def_prop_ro("step_is_open", &Reducer::step_is_open)
      .def_prop_ro("steps", &Reducer::steps)
      .def_prop_ro("plan_version", &Reducer::plan_version)
      .def("last_trace", &TraceOf);

  module.def("fingerprint_on_host", [](const std::vector<PyTensor>& values) {
    const v1::Fingerprint taken = Unlocked([&] { return FingerprintOf(TensorsOf(values), 0); });
    return std::tuple(Numbers(taken.projections().begin(), taken.projections().end()),
                      Numbers(taken.norms().begin(), taken.norms().end()));
  });

  module.def("overlapping_gradients", [](const std::vector<const Reducer*>& reducers) {
    std::vector<GradientSpan> spans;
    for (std::size_t position = 0; position < reducers.size(); ++position) {
      reducers[position]->AddGradientSpans(position, spans);
    }
    return FindOverlapping(std::move(spans));
  });

  module.def("finish_backward",
             [](const std::vector<std::tuple<std::shared_ptr<Reducer>, Role, Address>>& sets,
                const nb::callable& prepare) {
               std::vector<Participant> participants;
               participants.reserve(sets.size());
               for (const auto& [reducer, role, stream] : sets) {
                 participants.push_back({reducer, role, Pointer(stream)});
               }
               const auto call_prepare = [&](std::size_t position) {
                 const nb::gil_scoped_acquire acquire;
                 try {
                   prepare(position);
                   return absl::OkStatus();
                 } catch (nb::python_error& error) {
                   absl::Status status = absl::InternalError(nb::repr(error.value()).c_str());
                   error.restore();
                   return status;
                 }
               };
               Unlocked([&] { return FinishBackward(participants, call_prepare); });
               LentMemory::Collect();
             });
}

}  // namespace
}  // namespace gradsync::internal

NB_MODULE(_native, module) {
  // Scripts commonly keep their model until the interpreter ends.
  nanobind::set_leak_warnings(false);
  gradsync::internal::BindValues(module);
  gradsync::internal::BindLink(module);
  gradsync::internal::BindReducer(module);
  gradsync::internal::BindLoans(module);
  gradsync::internal::BindSnapshot(module);
}
