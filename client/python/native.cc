// gradsync._native: the client's internals for the PyTorch glue. _native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/chrono.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <tuple>
#include <utility>

#include "client/environment.h"
#include "client/group_link.h"
#include "client/link.h"
#include "client/reducer.h"
#include "client/step.h"
#include "client/utf8.h"

namespace nanobind::detail {
template <>
struct type_caster<gradsync::Dims> : list_caster<gradsync::Dims, std::int64_t> {};
}  // namespace nanobind::detail

namespace gradsync::internal {
namespace {

namespace nb = nanobind;

using Address = std::uintptr_t;
using PyTensor = std::tuple<std::string, Address, DType, Dims, Dims>;
using PyPlacement = std::tuple<Backend, int>;
using std::chrono::milliseconds;

// NOLINTNEXTLINE(performance-no-int-to-ptr): PyTorch gives addresses as integers.
void* Pointer(Address address) { return reinterpret_cast<void*>(address); }

Placement PlacementOf(const PyPlacement& placement) {
  return {std::get<0>(placement), std::get<1>(placement)};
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

// A pending Python exception comes first: it is what failed the call.
void Check(const absl::Status& status) {
  if (status.ok()) return;
  if (PyErr_Occurred() == nullptr) {
    const nb::object error =
        nb::module_::import_("gradsync._errors")
            .attr("from_status")(absl::StatusCodeToString(status.code()),
                                 AsUtf8(std::string(status.message())), FindingOf(status));
    PyErr_SetObject(error.type().ptr(), error.ptr());
  }
  throw nb::python_error();
}

template <typename T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Runs `call` without the GIL, and raises its error.
template <typename Call>
auto Unlocked(const Call& call) {
  return Check([&] {
    const nb::gil_scoped_release release;
    return call();
  }());
}

// Leaves a signal handler's exception pending for Check().
absl::Status CheckSignals() {
  const nb::gil_scoped_acquire acquire;
  if (PyErr_CheckSignals() == 0) return absl::OkStatus();
  return absl::CancelledError("a signal interrupted this rank while it waited for the others");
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
  nb::enum_<Role>(module, "Role")
      .value("STEP", Role::kStep)
      .value("BYPASS", Role::kBypass)
      .value("SKIP", Role::kSkip);
  nb::enum_<v1::Phase>(module, "Phase")
      .value("OTHER", v1::PHASE_OTHER)
      .value("FORWARD", v1::PHASE_FORWARD)
      .value("BACKWARD", v1::PHASE_BACKWARD)
      .value("SYNC", v1::PHASE_SYNC);
  nb::class_<Finding>(module, "Finding")
      .def_ro("kind", &Finding::kind)
      .def_ro("summary", &Finding::summary)
      .def_ro("ranks", &Finding::ranks)
      .def_ro("parameters", &Finding::parameters);
  module.def("duration_setting", [](const char* variable, milliseconds fallback) {
    return Check(DurationFromEnvironment(variable, fallback));
  });
}

WorkerOptions OptionsOf(nb::handle job, int world_size) {
  WorkerOptions options{.coordinator = nb::cast<std::string>(job.attr("coordinator")),
                        .job = nb::cast<std::string>(job.attr("name")),
                        .launch_id = nb::cast<std::uint64_t>(job.attr("launch_id")),
                        .generation = nb::cast<std::uint32_t>(job.attr("generation")),
                        .world_size = world_size};
  options.connect_timeout =
      Check(DurationFromEnvironment("GRADSYNC_CONNECT_TIMEOUT", options.connect_timeout));
  return options;
}

void BindLink(nb::module_& module) {
  nb::class_<Link>(module, "Link")
      .def_static("for_rank",
                  [](nb::handle job, int world_size, int rank, milliseconds timeout) {
                    WorkerOptions options = OptionsOf(job, world_size);
                    options.rank = rank;
                    options.timeout = timeout;
                    return Unlocked([&] { return Link::ForRank(options, CheckSignals); });
                  })
      .def_static("for_launcher",
                  [](nb::handle job, int world_size, const std::map<int, int>& pids) {
                    const WorkerOptions options = OptionsOf(job, world_size);
                    return Unlocked([&] { return Link::ForLauncher(options, pids); });
                  })
      .def("enter", [](Link& link, v1::Phase phase) { return link.progress().Enter(phase); })
      .def("finding", [](const Link& link) { return FindingOf(link.status()); })
      .def("raise_if_stopped",
           [](const Link& link) {
             if (const absl::Status status = link.status(); absl::IsAborted(status)) Check(status);
           })
      .def(
          "note_transfer",
          [](Link& link, bool send, std::optional<int> peer) {
            v1::AttachRequest request;
            request.mutable_peer_transfer()->set_send(send);
            if (peer.has_value()) request.mutable_peer_transfer()->set_peer(*peer);
            link.Send(std::move(request));
          },
          nb::arg("send"), nb::arg("peer").none())
      .def("report_exit",
           [](Link& link, int rank, int exit_code, int signal) {
             v1::AttachRequest request;
             request.mutable_rank_exit()->set_rank(rank);
             request.mutable_rank_exit()->set_exit_code(exit_code);
             request.mutable_rank_exit()->set_signal(signal);
             link.Send(std::move(request));
           })
      .def("close", &Link::Close, nb::call_guard<nb::gil_scoped_release>());

  nb::class_<GroupLink>(module, "Group")
      .def_static("open",
                  [](std::shared_ptr<Link> link, std::string name, std::vector<int> ranks,
                     milliseconds timeout) {
                    return Check(GroupLink::Open(std::move(link), std::move(name), std::move(ranks),
                                                 timeout));
                  })
      .def("announce", &GroupLink::Announce)
      .def("follow", [](GroupLink& group, bool leave_divisor, bool refuse_uneven, Address stream) {
        return Unlocked(
            [&] { return FollowSteps(group, {leave_divisor, refuse_uneven}, Pointer(stream)); });
      });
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

void BindReducer(nb::module_& module) {
  nb::class_<Reducer>(module, "Reducer")
      .def_static("register",
                  [](const std::shared_ptr<GroupLink>& group, std::string name,
                     const std::vector<PyTensor>& parameters, const std::vector<PyTensor>& buffers,
                     const PyPlacement& placement, std::uint64_t bucket_bytes) {
                    const Reducer::Declaration declaration{std::move(name), TensorsOf(parameters),
                                                           TensorsOf(buffers),
                                                           PlacementOf(placement), bucket_bytes};
                    return Unlocked([&] { return Reducer::Register(group, declaration); });
                  })
      .def("declare_parameters",
           [](Reducer& self, const std::vector<PyTensor>& tensors, const PyPlacement& placement) {
             Check(self.DeclareParameters(TensorsOf(tensors), PlacementOf(placement)));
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
      .def("begin_backward", &Reducer::BeginBackward)
      .def("abandon_backward", &Reducer::AbandonBackward)
      .def("allow_launch", [](Reducer& self) { Unlocked([&] { return self.AllowLaunch(); }); })
      .def("hold", &Reducer::Hold)
      .def("mark_ready",
           [](Reducer& self, std::size_t index, Address address, Dims strides, Address stream) {
             Unlocked([&] {
               return self.MarkReady(index, DenseGradient(address, std::move(strides), true, false),
                                     Pointer(stream));
             });
           })
      .def("mark_ready_empty",
           [](Reducer& self, std::size_t index, Address stream) {
             Unlocked([&] { return self.MarkReady(index, {}, Pointer(stream)); });
           })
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
      .def("set_frozen",
           [](Reducer& self, std::size_t index) { self.SetGradient(index, {.frozen = true}); })
      .def("receive_dense",
           [](Reducer& self, std::size_t index, Address address, Dims strides) {
             self.SetGradient(index, {.memory = {Pointer(address), std::move(strides)}});
           })
      .def("receive_rows",
           [](Reducer& self, std::size_t index, Address coordinates, Address values) {
             self.ReceiveRows(index, Pointer(coordinates), Pointer(values));
           })
      .def("missing_memory", &Reducer::MissingMemory)
      .def("sparse_exchanges", &SparseExchangesOf)
      .def_prop_ro("divisor", [](const Reducer& self) { return self.verdict().divisor(); })
      .def_prop_ro("steps", &Reducer::steps)
      .def_prop_ro("plan_version", &Reducer::plan_version)
      .def("last_trace", &TraceOf);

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
}
