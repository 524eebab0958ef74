// Binds Reducer: a model's declaration, and the gradients that a backward gives it.
#include <chrono>
#include <cstdint>
#include <optional>
#include <tuple>
#include <utility>

#include "client/python/native/bindings.h"
#include "client/python/native/lent_memory.h"
#include "client/python/native/process_group.h"
#include "client/python/native/tensor_arguments.h"
#include "client/reduce/reducer.h"
#include "common/text.h"

namespace gradsync::internal {
namespace {

using PyPlacement = std::tuple<Backend, int>;

Placement PlacementOf(const PyPlacement& placement) {
  return {std::get<0>(placement), std::get<1>(placement)};
}

v1::Averaging AveragingOf(nb::handle given) {
  constexpr std::size_t kMaxHookNameBytes = 200;
  v1::Averaging averaging;
  averaging.set_hook(Clip(nb::cast<std::string>(given.attr("hook")), kMaxHookNameBytes));
  averaging.set_in_place(nb::cast<bool>(given.attr("in_place")));
  if (const auto narrow = nb::cast<std::optional<DType>>(given.attr("wire_dtype"))) {
    averaging.set_wire_dtype(static_cast<v1::DataType>(*narrow));
  }
  return averaging;
}

Reducer::Withhold WithholdOf(nb::object callable) {
  return [callable = Shared(std::move(callable))](std::span<const std::uint32_t> parameters) {
    return CallPython([&] { (*callable)(std::vector(parameters.begin(), parameters.end())); });
  };
}

void BindTensorEnums(nb::module_& module) {
  nb::enum_<DType> dtypes(module, "DType");
  for (int value = 1; SizeOf(static_cast<DType>(value)) > 0; ++value) {
    dtypes.value(NameOf(static_cast<DType>(value)).data(),  // NOLINT: names are literals.
                 static_cast<DType>(value));
  }
  nb::enum_<Reduction>(module, "Reduction")
      .value("SUM", Reduction::kSum)
      .value("MIN", Reduction::kMin)
      .value("MAX", Reduction::kMax);
  nb::enum_<Backend>(module, "Backend")
      .value("CPU", Backend::kCpu)
      .value("NCCL", Backend::kNccl)
      .value("STAGED", Backend::kStaged);
}

// When backward ended, and each bucket's bytes, launch and arrival, in seconds since backward
// began.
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

nb::list LayoutsOf(Reducer& reducer) {
  nb::list layouts;
  if (reducer.declaration().has_changed_parameters()) return layouts;
  for (const BucketLayout& layout : reducer.transport_carrier().Layouts()) {
    nb::list entries;
    for (const auto& [parameter, offset, strides] : layout.entries) {
      entries.append(nb::make_tuple(parameter, offset, strides));
    }
    layouts.append(nb::make_tuple(layout.count, entries));
  }
  return layouts;
}

}  // namespace

void BindReducer(nb::module_& module) {
  BindTensorEnums(module);
  nb::class_<Reducer>(module, "Reducer")
      .def_static("register",
                  [](const std::shared_ptr<GroupClient>& group, std::string name,
                     const std::vector<PyTensor>& parameters, const std::vector<PyTensor>& buffers,
                     const PyPlacement& placement, std::uint64_t bucket_bytes, nb::handle averaging,
                     nb::object link_for, std::shared_ptr<LaunchOrder> launch_order,
                     nb::object withhold, const nb::bytes& planner) {
                    const Reducer::Registration registration{std::move(name),
                                                             TensorsOf(parameters),
                                                             TensorsOf(buffers),
                                                             PlacementOf(placement),
                                                             bucket_bytes,
                                                             AveragingOf(averaging),
                                                             ProcessGroupsOf(std::move(link_for)),
                                                             std::move(launch_order),
                                                             WithholdOf(std::move(withhold)),
                                                             {planner.c_str(), planner.size()}};
                    return Unlocked([&] { return Reducer::Register(group, registration); });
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
      .def("save_planner",
           [](const Reducer& self) {
             const std::string state = self.SavePlanner();
             return nb::bytes(state.data(), state.size());
           })
      .def("set_hook", &Reducer::SetHook)
      .def("layouts", &LayoutsOf)
      .def("lend",
           [](Reducer& self, std::size_t position, nb::object owner, Address address,
              std::int64_t bytes) {
             self.transport_carrier().Lend(position,
                                           LentMemory::Of(std::move(owner), address, bytes));
           })
      .def("is_launched", &Reducer::IsLaunched)
      .def("claim_fingerprint", &Reducer::ClaimFingerprint)
      .def("begin_backward", &Reducer::BeginBackward)
      .def("abandon_backward", &Reducer::AbandonBackward)
      .def("allow_launch", [](Reducer& self) { Unlocked([&] { return self.AllowLaunch(); }); })
      .def("set_dense",
           [](Reducer& self, std::size_t index, Address address, Dims strides, bool used,
              bool frozen) {
             self.SetGradient(index, {.form = Gradient::Form::kDense,
                                      .memory = {Pointer(address), std::move(strides)},
                                      .used = used,
                                      .frozen = frozen});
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
             SparseRows& rows = self.backward().gradient(index).rows;
             rows.gathered_coordinates = Pointer(coordinates);
             rows.gathered_values = Pointer(values);
           })
      .def("missing_memory",
           [](Reducer& self) {
             return self.backward().WithoutDenseGradient(DenseResults(self.verdict()));
           })
      .def("sparse_exchanges", &SparseExchangesOf)
      .def("last_trace", &TraceOf)
      .def_prop_ro("non_finite", &Reducer::non_finite)
      .def_prop_ro("fingerprints", &Reducer::fingerprints)
      .def_prop_ro("divisor", [](const Reducer& self) { return self.verdict().divisor(); })
      .def_prop_ro("is_direct", [](const Reducer& self) { return self.route().is_direct(); })
      .def_prop_ro("has_changes",
                   [](const Reducer& self) { return self.declaration().has_changed_parameters(); })
      .def_prop_ro("id", &Reducer::id)
      .def_prop_ro("needs_order", [](const Reducer& self) { return self.needs_order(); })
      .def_prop_ro("steps", &Reducer::steps)
      .def_prop_ro("plan_version",
                   [](Reducer& self) { return self.transport_carrier().plan().version(); });
}

}  // namespace gradsync::internal
