// What the native module's source files share: errors in both directions, and the GIL.
#ifndef GRADSYNC_CLIENT_PYTHON_NATIVE_BINDINGS_H_
#define GRADSYNC_CLIENT_PYTHON_NATIVE_BINDINGS_H_

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/base/utf8.h"
#include "client/control/coordinator_client.h"
#include "common/text.h"
#include "gradsync/finding.h"

namespace gradsync::internal {

namespace nb = nanobind;

using Address = std::uintptr_t;

// NOLINTNEXTLINE(performance-no-int-to-ptr): PyTorch gives addresses as integers.
inline void* Pointer(Address address) { return reinterpret_cast<void*>(address); }

// Raises a failed status as the matching exception of gradsync._errors. If a Python exception is
// pending, as after Ctrl-C or a failed CallPython(), that is the cause and is raised instead.
inline void Check(const absl::Status& status) {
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

// Runs `call` with the GIL. If it raises, this returns an error and leaves the exception pending,
// for Check() to raise once the C++ frames in between have returned.
template <typename Call>
absl::Status CallPython(const Call& call) {
  const nb::gil_scoped_acquire acquire;
  try {
    call();
    return absl::OkStatus();
  } catch (nb::python_error& error) {
    absl::Status status = absl::InternalError(nb::repr(error.value()).c_str());
    error.restore();
    return status;
  }
}

// Shares a Python object with C++ code, whose last share may go on a thread without the GIL.
inline std::shared_ptr<nb::object> Shared(nb::object object) {
  return {new nb::object(std::move(object)), [](const nb::object* held) {
            const nb::gil_scoped_acquire acquire;
            delete held;
          }};
}

// Shortens `text` to fit the coordinator's limit on the length of a name.
inline std::string ClipName(std::string_view text) { return Clip(text, 1000); }

// Timing a phase on a GPU queues an event, which blocks while a stuck GPU's queue is full. The
// thread that aborts the GPU's work needs the GIL then.
inline std::optional<nb::gil_scoped_release> ReleaseIfOnGpu(CoordinatorClient& client) {
  if (!client.activity().has_timeline()) return std::nullopt;
  return std::optional<nb::gil_scoped_release>(std::in_place);
}

// Each adds one source file's classes and functions to the module.
void BindCoordinator(nb::module_& module);
void BindReducer(nb::module_& module);
void BindDiagnosis(nb::module_& module);
void BindHook(nb::module_& module);
void BindStep(nb::module_& module);
void BindBorrowedGradients(nb::module_& module);
void BindSnapshot(nb::module_& module);
void BindWatch(nb::module_& module);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_PYTHON_NATIVE_BINDINGS_H_
