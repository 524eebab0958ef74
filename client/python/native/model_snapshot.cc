// Notices when a script has changed its model. The check runs before every backward, so it is
// written in C++ and makes no Python object for each module or parameter.
#include <cstddef>
#include <utility>
#include <vector>

#include "client/python/native/bindings.h"

namespace gradsync::internal {
namespace {

// Remembers the attributes `names` of each of `objects`, so that IsCurrent() can say whether any
// has changed. An attribute that is a dict is compared by its keys and the identities of its
// values.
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
  // Calls `visit(value, by_identity)` for each value in a fixed order. Stops, and returns false, as
  // soon as `visit` returns false.
  template <typename Visitor>
  bool Visit(const Visitor& visit) const {
    for (const nb::handle object : objects_) {
      for (const nb::handle name : names_) {
        nb::object value = nb::getattr(object, name);
        if (PyDict_Check(value.ptr()) == 0 &&
            PyType_HasFeature(Py_TYPE(value.ptr()), Py_TPFLAGS_HEAPTYPE) != 0 &&
            nb::hasattr(value, "items")) {
          value = nb::module_::import_("builtins")
                      .attr("dict")(value.attr("items")());  // TorchScript only imitates a dict.
        }
        if (!nb::isinstance<nb::dict>(value)) {
          if (!visit(value, false)) return false;
          continue;
        }
        for (const auto [key, item] : nb::borrow<nb::dict>(value)) {
          if (!visit(key, false) || !visit(item, true)) return false;
        }
        if (!visit(nb::none(), true)) return false;  // Marks the dict's end.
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
