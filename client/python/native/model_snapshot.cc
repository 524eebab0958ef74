// Notices changes to a model, without making a Python object for each of its parts.
#include <cstddef>
#include <utility>
#include <vector>

#include "client/python/native/bindings.h"

namespace gradsync::internal {
namespace {

// What some attributes of some objects are. Of a dict, what counts is which items it holds.
class Snapshot {
 public:
  Snapshot(nb::list objects, nb::tuple names)
      : objects_(std::move(objects)), names_(std::move(names)) {
    Visit([this](nb::handle value, bool /*by_identity*/) {
      values_.push_back(nb::borrow(value));
      return true;
    });
  }

  [[nodiscard]] bool IsCurrent() const {
    std::size_t next = 0;
    const bool same = Visit([&](nb::handle value, bool by_identity) {
      if (next == values_.size()) return false;
      const nb::object& before = values_[next++];
      return value.is(before) ||
             (!by_identity && value.type().is(before.type()) && value.equal(before));
    });
    return same && next == values_.size();
  }

 private:
  // Stops, and returns false, once `visit` does.
  template <typename Visitor>
  bool Visit(const Visitor& visit) const {
    for (const nb::handle object : objects_) {
      for (const nb::handle name : names_) {
        nb::object value = nb::getattr(object, name);
        if (PyDict_Check(value.ptr()) == 0 &&
            PyType_HasFeature(Py_TYPE(value.ptr()), Py_TPFLAGS_HEAPTYPE) != 0 &&
            nb::hasattr(value, "items")) {
          value = nb::module_::import_("builtins")
                      .attr("dict")(value.attr("items")());  // TorchScript's tables.
        }
        if (!nb::isinstance<nb::dict>(value)) {
          if (!visit(value, false)) return false;
          continue;
        }
        for (const auto [key, item] : nb::borrow<nb::dict>(value)) {
          if (!visit(key, false) || !visit(item, true)) return false;
        }
        if (!visit(nb::none(), true)) return false;  // Marks its end.
      }
    }
    return true;
  }

  const nb::list objects_;
  const nb::tuple names_;
  std::vector<nb::object> values_;
};

}  // namespace

void BindSnapshot(nb::module_& module) {
  nb::class_<Snapshot>(module, "Snapshot")
      .def(nb::init<nb::list, nb::tuple>())
      .def("is_current", &Snapshot::IsCurrent);
}

}  // namespace gradsync::internal
