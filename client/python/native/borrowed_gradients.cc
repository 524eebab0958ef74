// The work that a backward does for each parameter, through Python's C API, so that a step runs no
// Python frame for one. What is unusual about a gradient is left to _gradients.py.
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

// How to ask PyTorch about a tensor. The callables are written in C.
struct TensorApi {
  nb::object tensor_type;
  nb::object strided;
  nb::object version_of;
  nb::object hooks_of;

  nb::object data_ptr = Interned("data_ptr");
  nb::object direct = Interned("direct");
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
  nb::object tap = Interned("tap");
  nb::object used = Interned("used");
};

bool IsTrue(nb::handle value) { return value.ptr() == Py_True; }

// A parameter's hook. Between two of autograd's kernels all code is out of the cache, and each call
// into PyTorch costs several times what it does in a loop. So while a tap is open, it only notes
// that it was called. It is a callable object, because Dynamo warns of a built-in function.
struct GradientHook {
  static PyObject* Call(PyObject* self, PyObject* arguments, PyObject* /*keywords*/) {
    const GradientHook& tap = *nb::inst_ptr<GradientHook>(self);
    if (tap.log == nullptr) return PyObject_CallObject(tap.otherwise.ptr(), arguments);
    tap.log->push_back(tap.index);
    Py_RETURN_NONE;
  }

  nb::object otherwise;
  std::vector<std::size_t>* log = nullptr;  // Null while it is closed.
  std::size_t index = 0;
};

// One set's gradients in one backward. It keeps alive every tensor whose address the reducer has.
class BorrowedGradients {
 public:
  BorrowedGradients(const TensorApi& api, std::shared_ptr<Reducer> reducer, nb::list tracked,
                    nb::object stream)
      : api_(api),
        reducer_(std::move(reducer)),
        tracked_(std::move(tracked)),
        current_stream_(std::move(stream)),
        loans_(tracked_.size()) {
    arrived_.reserve(loans_.size());
  }

  BorrowedGradients(const BorrowedGradients&) = delete;
  BorrowedGradients& operator=(const BorrowedGradients&) = delete;
  ~BorrowedGradients() { CloseTaps(); }

  void Postpone(nb::handle set) {
    taps_.reserve(loans_.size());
    postponed_.reserve(loans_.size());
    for (std::size_t index = 0; index < loans_.size(); ++index) {
      if (!tracked_[index].attr(api_.owner)().is(set)) continue;
      GradientHook& tap =
          nb::cast<GradientHook&>(taps_.emplace_back(tracked_[index].attr(api_.tap)));
      tap.log = &postponed_;
      tap.index = index;
    }
  }

  bool CatchUp() {
    CloseTaps();
    bool all_were_plain = true;
    for (const std::size_t index : std::exchange(postponed_, {})) {
      Loan& loan = loans_[index];
      loan.is_final = Arrive(index);
      all_were_plain &= loan.arrived && !loan.version_before_hooks;
    }
    return all_were_plain;
  }

  bool Arrive(std::size_t index) {
    Loan& loan = loans_.at(index);
    const nb::object parameter = ParameterAt(index);
    const nb::object gradient = parameter.attr(api_.grad);
    if (!gradient.is_none()) {
      nb::setattr(tracked_[index], api_.used, nb::bool_(true));
      if (!std::exchange(loan.arrived, true)) arrived_.push_back(index);
    }
    if (const nb::object hooks = api_.hooks_of(parameter); !hooks.is_none() && nb::len(hooks) > 1) {
      // The script's own hooks run next, and may change the gradient unseen.
      if (!loan.version_before_hooks) loan.version_before_hooks = VersionOf(parameter);
      return false;
    }
    if (reducer_ == nullptr) return false;

    Gradient ready;
    const bool is_lent = IsRaw(gradient);
    Note(index, is_lent ? gradient : nb::object());
    if (is_lent) {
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
    reducer_->is_direct() ? Check(mark()) : Unlocked(mark);
    return is_lent;
  }

  void Note(std::size_t index, nb::object gradient) {
    Loan& loan = loans_.at(index);
    if (loan.gradient.is_valid() && !loan.gradient.is(gradient)) {
      replaced_.push_back(std::move(loan.gradient));
    }
    loan.gradient = std::move(gradient);
    loan.version = loan.gradient.is_valid() ? VersionOf(loan.gradient) : 0;
  }

  [[nodiscard]] std::optional<std::size_t> FirstStepped() const {
    for (const std::size_t index : arrived_) {
      if (loans_[index].is_final) continue;
      const nb::object parameter = ParameterAt(index);
      const std::optional<std::int64_t> before = loans_[index].version_before_hooks;
      if (nb::getattr(parameter, api_.grad).is_none() ||
          (before && before != VersionOf(parameter))) {
        return index;
      }
    }
    return std::nullopt;
  }

  std::vector<std::size_t> Unsettled(Reducer& reducer, nb::handle set) const {
    std::vector<std::size_t> unsettled;
    for (std::size_t index = 0; index < loans_.size(); ++index) {
      if (loans_[index].is_final) continue;
      const nb::object parameter = ParameterAt(index);
      const bool is_owned = tracked_[index].attr(api_.owner)().is(set);
      const nb::object gradient = is_owned ? nb::getattr(parameter, api_.grad) : nb::none();
      if (gradient.is_none()) {
        if (is_owned && IsTrue(nb::getattr(parameter, api_.requires_grad))) continue;
        reducer.SetGradient(index, {.frozen = true});
      } else if (!gradient.is(loans_[index].gradient) ||
                 loans_[index].version != VersionOf(gradient)) {
        unsettled.push_back(index);
      }
    }
    return unsettled;
  }

  [[nodiscard]] const std::vector<std::size_t>& arrived() const { return arrived_; }

 private:
  struct Loan {
    nb::object gradient;  // The dense one that the reducer has, if any, and its state then.
    std::int64_t version = 0;
    bool arrived = false;
    bool is_final = false;                             // It was lent after backward had ended.
    std::optional<std::int64_t> version_before_hooks;  // The parameter's.
  };

  void CloseTaps() {
    for (const nb::object& tap : std::exchange(taps_, {}))
      nb::inst_ptr<GradientHook>(tap)->log = nullptr;
  }

  [[nodiscard]] nb::object ParameterAt(std::size_t index) const {
    return tracked_[index].attr(api_.parameter);
  }
  [[nodiscard]] std::int64_t VersionOf(nb::handle tensor) const {
    return nb::cast<std::int64_t>(api_.version_of(tensor));
  }
  [[nodiscard]] bool IsRaw(nb::handle gradient) const {
    return gradient.type().is(api_.tensor_type) &&
           nb::getattr(gradient, api_.layout).is(api_.strided) &&
           !IsTrue(gradient.attr(api_.is_conj)()) && !IsTrue(gradient.attr(api_.is_neg)());
  }

  const TensorApi& api_;
  const std::shared_ptr<Reducer> reducer_;
  const nb::list tracked_;
  const nb::object current_stream_;
  std::vector<Loan> loans_;
  std::vector<std::size_t> arrived_;
  std::vector<nb::object> replaced_;
  std::vector<nb::object> taps_;  // The open ones.
  std::vector<std::size_t> postponed_;
};

void OnGradient(const TensorApi& api, nb::handle running_backward, nb::handle otherwise,
                nb::handle weak_tracked, nb::handle /*parameter*/) {
  const nb::object tracked = weak_tracked();
  if (tracked.is_none()) return;
  const nb::object backward = nb::steal(PyObject_CallNoArgs(running_backward.ptr()));
  if (!backward.is_valid()) PyErr_Clear();
  if (backward.is_valid() && !backward.is_none()) {
    const nb::object direct = backward.attr(api.direct);
    if (PyObject* const loans = PyDict_GetItem(direct.ptr(), tracked.attr(api.owner)().ptr())) {
      const nb::object held = nb::borrow(loans);
      nb::cast<BorrowedGradients&>(held).Arrive(nb::cast<std::size_t>(tracked.attr(api.index)));
      return;
    }
  }
  otherwise(tracked);
}

}  // namespace

void BindLoans(nb::module_& module) {
  nb::class_<TensorApi>(module, "TensorApi")
      .def(nb::init<nb::object, nb::object, nb::object, nb::object>());
  static const std::array<PyType_Slot, 2> kTapSlots = {
      {{Py_tp_call, reinterpret_cast<void*>(GradientHook::Call)}, {0, nullptr}}};
  nb::class_<GradientHook>(module, "GradientHook", nb::type_slots(kTapSlots.data()))
      .def(nb::init<nb::object>());
  nb::class_<BorrowedGradients>(module, "BorrowedGradients")
      .def(nb::init<const TensorApi&, std::shared_ptr<Reducer>, nb::list, nb::object>(),
           nb::arg("api"), nb::arg("reducer").none(), nb::arg("tracked"), nb::arg("stream").none(),
           nb::keep_alive<1, 2>())
      .def("postpone", &BorrowedGradients::Postpone)
      .def("catch_up", &BorrowedGradients::CatchUp)
      .def("arrive", &BorrowedGradients::Arrive)
      .def("note", &BorrowedGradients::Note)
      .def("first_stepped", &BorrowedGradients::FirstStepped)
      .def("unsettled", &BorrowedGradients::Unsettled)
      .def_prop_ro("arrived", &BorrowedGradients::arrived);
  module.def("on_gradient", &OnGradient);
}

}  // namespace gradsync::internal
