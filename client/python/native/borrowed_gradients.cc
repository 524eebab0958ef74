// The work that a backward does for each parameter. It uses Python's C API, so that an ordinary
// step runs no Python frame for each parameter. Unusual gradients are left to _ddp/gradients.py.
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "client/python/native/bindings.h"
#include "client/reduce/reducer.h"

namespace gradsync::internal {
namespace {

nb::object Interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

// The objects and names with which this file inspects tensors. `version_of` and `hooks_of` are
// written in C. The strings also name attributes of TrackedParameter (_ddp/tracked_parameter.py)
// and of Backward (_ddp/backward_pass.py), so rename those together with these.
struct TensorApi {
  nb::object tensor_type;
  nb::object strided;
  nb::object version_of;
  nb::object hooks_of;

  nb::object data_ptr = Interned("data_ptr");
  nb::object fast_path = Interned("fast_path");
  nb::object grad = Interned("grad");
  nb::object index = Interned("index");
  nb::object is_conj = Interned("is_conj");
  nb::object is_contiguous = Interned("is_contiguous");
  nb::object is_neg = Interned("is_neg");
  nb::object layout = Interned("layout");
  nb::object owner = Interned("owner");
  nb::object parameter = Interned("parameter");
  nb::object requires_grad = Interned("requires_grad");
  nb::object stride = Interned("stride");
  nb::object gradient_hook = Interned("gradient_hook");
  nb::object used = Interned("used");
};

bool IsTrue(nb::handle value) { return value.ptr() == Py_True; }

// The hook that autograd calls after it has accumulated a parameter's gradient.
//
// Between two of autograd's kernels the CPU's caches are cold, so each call into PyTorch costs
// several times what it does in a loop. Where nothing needs the gradient before backward ends, the
// hook therefore only logs that it was called. It is a callable object and not a built-in function,
// because Dynamo warns that it cannot trace those.
struct GradientHook {
  static PyObject* Call(PyObject* self, PyObject* arguments, PyObject* /*keywords*/) {
    const GradientHook& hook = *nb::inst_ptr<GradientHook>(self);
    if (hook.log == nullptr) return PyObject_CallObject(hook.otherwise.ptr(), arguments);
    hook.log->push_back(hook.index);
    Py_RETURN_NONE;
  }

  nb::object otherwise;                     // Called when there is no log.
  std::vector<std::size_t>* log = nullptr;  // Set while arrivals are postponed.
  std::size_t index = 0;
};

// One parameter set's gradients in one backward. It keeps alive every tensor whose address the
// reducer has. _native.pyi gives the contract of each method.
class BorrowedGradients {
 public:
  BorrowedGradients(const TensorApi& api, std::shared_ptr<Reducer> reducer, nb::list tracked,
                    nb::object stream)
      : api_(api),
        reducer_(std::move(reducer)),
        tracked_(std::move(tracked)),
        current_stream_(std::move(stream)),
        borrowed_(tracked_.size()) {
    arrived_.reserve(borrowed_.size());
  }

  BorrowedGradients(const BorrowedGradients&) = delete;
  BorrowedGradients& operator=(const BorrowedGradients&) = delete;
  ~BorrowedGradients() { StopLogging(); }

  void Postpone(nb::handle owner) {
    logging_hooks_.reserve(borrowed_.size());
    postponed_.reserve(borrowed_.size());
    for (std::size_t index = 0; index < borrowed_.size(); ++index) {
      if (!tracked_[index].attr(api_.owner)().is(owner)) continue;
      GradientHook& hook = nb::cast<GradientHook&>(
          logging_hooks_.emplace_back(tracked_[index].attr(api_.gradient_hook)));
      hook.log = &postponed_;
      hook.index = index;
    }
  }

  bool CatchUp() {
    StopLogging();
    bool all_were_plain = true;
    for (const std::size_t index : std::exchange(postponed_, {})) {
      Borrowed& entry = borrowed_[index];
      entry.is_final = Arrive(index);
      all_were_plain &= entry.arrived && !entry.version_before_hooks;
    }
    return all_were_plain;
  }

  bool Arrive(std::size_t index) {
    Borrowed& entry = borrowed_.at(index);
    const nb::object parameter = ParameterAt(index);
    const nb::object gradient = parameter.attr(api_.grad);
    if (!gradient.is_none()) {
      nb::setattr(tracked_[index], api_.used, nb::bool_(true));
      if (!std::exchange(entry.arrived, true)) arrived_.push_back(index);
    }
    if (const nb::object hooks = api_.hooks_of(parameter); !hooks.is_none() && nb::len(hooks) > 1) {
      // The script's own hooks run next, and could change the gradient after its bucket has been
      // launched. So the reducer gets this gradient only when backward has ended.
      if (!entry.version_before_hooks) entry.version_before_hooks = VersionOf(parameter);
      return false;
    }
    if (reducer_ == nullptr) return false;

    Gradient ready;
    const bool is_raw = IsRaw(gradient);
    Note(index, is_raw ? gradient : nb::object());
    if (is_raw) {
      ready.form = Gradient::Form::kDense;
      ready.memory.data = Pointer(nb::cast<Address>(gradient.attr(api_.data_ptr)()));
      ready.used = true;
      if (!IsTrue(gradient.attr(api_.is_contiguous)())) {
        for (const nb::handle stride : nb::object(gradient.attr(api_.stride)())) {
          ready.memory.strides.push_back(nb::cast<std::int64_t>(stride));
        }
      }
    }
    const Address stream = current_stream_.is_none() ? 0 : nb::cast<Address>(current_stream_());
    const auto mark = [&] { return reducer_->MarkReady(index, std::move(ready), Pointer(stream)); };
    // Over a direct route no transfer starts here, so releasing the GIL would only cost time.
    reducer_->route().is_direct() && !reducer_->needs_order() ? Check(mark()) : Unlocked(mark);
    return is_raw;
  }

  void Note(std::size_t index, nb::object gradient) {
    Borrowed& entry = borrowed_.at(index);
    if (entry.gradient.is_valid() && !entry.gradient.is(gradient)) {
      replaced_.push_back(std::move(entry.gradient));
    }
    entry.gradient = std::move(gradient);
    entry.version = entry.gradient.is_valid() ? VersionOf(entry.gradient) : 0;
  }

  [[nodiscard]] std::optional<std::size_t> FirstUpdated() const {
    for (const std::size_t index : arrived_) {
      if (borrowed_[index].is_final) continue;
      const nb::object parameter = ParameterAt(index);
      const std::optional<std::int64_t> before = borrowed_[index].version_before_hooks;
      if (nb::getattr(parameter, api_.grad).is_none() ||
          (before && before != VersionOf(parameter))) {
        return index;
      }
    }
    return std::nullopt;
  }

  std::vector<std::size_t> Outdated(Reducer& reducer, nb::handle owner) const {
    std::vector<std::size_t> outdated;
    for (std::size_t index = 0; index < borrowed_.size(); ++index) {
      if (borrowed_[index].is_final) continue;
      const nb::object parameter = ParameterAt(index);
      const bool is_owned = tracked_[index].attr(api_.owner)().is(owner);
      const nb::object gradient = is_owned ? nb::getattr(parameter, api_.grad) : nb::none();
      if (gradient.is_none()) {
        if (is_owned && IsTrue(nb::getattr(parameter, api_.requires_grad))) continue;
        reducer.SetGradient(index, {.frozen = true});
      } else if (!gradient.is(borrowed_[index].gradient) ||
                 borrowed_[index].version != VersionOf(gradient)) {
        outdated.push_back(index);
      }
    }
    return outdated;
  }

  [[nodiscard]] const std::vector<std::size_t>& arrived() const { return arrived_; }

 private:
  struct Borrowed {
    nb::object gradient;       // The dense gradient that the reducer has, if any.
    std::int64_t version = 0;  // That gradient's version counter when the reducer got it.
    bool arrived = false;
    bool is_final = false;  // The reducer got it after backward had ended, so it needs no recheck.
    // The parameter's version before the script's own hooks ran. If it moves, a hook has stepped an
    // optimizer inside backward.
    std::optional<std::int64_t> version_before_hooks;
  };

  void StopLogging() {
    for (const nb::object& hook : std::exchange(logging_hooks_, {}))
      nb::inst_ptr<GradientHook>(hook)->log = nullptr;
  }

  [[nodiscard]] nb::object ParameterAt(std::size_t index) const {
    return tracked_[index].attr(api_.parameter);
  }
  [[nodiscard]] std::int64_t VersionOf(nb::handle tensor) const {
    return nb::cast<std::int64_t>(api_.version_of(tensor));
  }
  // Whether `gradient` is a plain dense tensor whose memory holds its values as they are.
  [[nodiscard]] bool IsRaw(nb::handle gradient) const {
    return gradient.type().is(api_.tensor_type) &&
           nb::getattr(gradient, api_.layout).is(api_.strided) &&
           !IsTrue(gradient.attr(api_.is_conj)()) && !IsTrue(gradient.attr(api_.is_neg)());
  }

  const TensorApi& api_;
  const std::shared_ptr<Reducer> reducer_;
  const nb::list tracked_;
  const nb::object current_stream_;
  std::vector<Borrowed> borrowed_;
  std::vector<std::size_t> arrived_;
  std::vector<nb::object> replaced_;  // Superseded gradients, which a GPU may still be reading.
  std::vector<nb::object> logging_hooks_;  // The hooks that are logging to `postponed_`.
  std::vector<std::size_t> postponed_;
};

void OnGradient(const TensorApi& api, nb::handle running_backward, nb::handle otherwise,
                nb::handle weak_tracked, nb::handle /*parameter*/) {
  const nb::object tracked = weak_tracked();
  if (tracked.is_none()) return;
  const nb::object backward = nb::steal(PyObject_CallNoArgs(running_backward.ptr()));
  if (!backward.is_valid()) PyErr_Clear();
  if (backward.is_valid() && !backward.is_none()) {
    const nb::object fast_path = backward.attr(api.fast_path);
    if (PyObject* const gradients =
            PyDict_GetItem(fast_path.ptr(), tracked.attr(api.owner)().ptr())) {
      const nb::object alive = nb::borrow(gradients);
      nb::cast<BorrowedGradients&>(alive).Arrive(nb::cast<std::size_t>(tracked.attr(api.index)));
      return;
    }
  }
  otherwise(tracked);
}

}  // namespace

void BindBorrowedGradients(nb::module_& module) {
  nb::class_<TensorApi>(module, "TensorApi")
      .def(nb::init<nb::object, nb::object, nb::object, nb::object>());
  static const std::array<PyType_Slot, 2> kHookSlots = {
      {{Py_tp_call, reinterpret_cast<void*>(GradientHook::Call)}, {0, nullptr}}};
  nb::class_<GradientHook>(module, "GradientHook", nb::type_slots(kHookSlots.data()))
      .def(nb::init<nb::object>());
  nb::class_<BorrowedGradients>(module, "BorrowedGradients")
      .def(nb::init<const TensorApi&, std::shared_ptr<Reducer>, nb::list, nb::object>(),
           nb::arg("api"), nb::arg("reducer").none(), nb::arg("tracked"), nb::arg("stream").none(),
           nb::keep_alive<1, 2>())
      .def("postpone", &BorrowedGradients::Postpone)
      .def("catch_up", &BorrowedGradients::CatchUp)
      .def("arrive", &BorrowedGradients::Arrive)
      .def("note", &BorrowedGradients::Note)
      .def("first_updated", &BorrowedGradients::FirstUpdated)
      .def("outdated", &BorrowedGradients::Outdated)
      .def_prop_ro("arrived", &BorrowedGradients::arrived);
  module.def("on_gradient", &OnGradient);
}

}  // namespace gradsync::internal
