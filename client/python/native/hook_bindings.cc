// Binds HookCarrier, and lets it call the CommHook of _ddp/comm_hook.py.
#include <nanobind/stl/tuple.h>
#include <cstdint>
#include <memory>
#include <span>
#include <tuple>
#include <utility>

#include "client/python/native/bindings.h"
#include "client/reduce/hook_carrier.h"
#include "common/bitmap.h"

namespace gradsync::internal {
namespace {

using Indices = std::vector<std::uint32_t>;

// Holds the Python object weakly. Python's collector cannot see a reference held here, and a hook's
// state often refers back to the model, which would then never be freed.
class PythonCommHook final : public CommHook {
 public:
  explicit PythonCommHook(nb::handle hook) : hook_(hook) {}
  ~PythonCommHook() override {
    const nb::gil_scoped_acquire acquire;
    hook_.reset();
  }

  absl::Status Call(std::size_t position, bool is_last, std::span<const std::uint32_t> parameters,
                    bool is_zeros) override {
    return CallPython([&] {
      Method("call")(position, is_last, Indices(parameters.begin(), parameters.end()), is_zeros);
    });
  }

  absl::StatusOr<bool> IsBusy() override { return Ask<bool>("is_busy"); }

  absl::Status AwaitIdle() override {
    return CallPython([&] { Method("await_idle")(); });
  }

  absl::Status Collect(std::size_t bucket_count, std::string_view used, double scale) override {
    Indices indices;
    ForEachBit(used, [&](std::size_t index) { indices.push_back(index); });
    return CallPython([&] { Method("collect")(bucket_count, indices, scale); });
  }

  absl::StatusOr<ParameterOrders> Orders() override {
    auto orders = Ask<std::tuple<Indices, Indices, Indices>>("orders");
    if (!orders.ok()) return orders.status();
    auto& [arrived, defined, dense] = *orders;
    return ParameterOrders{std::move(arrived), std::move(defined), std::move(dense)};
  }

  absl::StatusOr<bool> IsInJoin() override { return Ask<bool>("is_in_join"); }

 private:
  [[nodiscard]] nb::object Method(const char* name) const { return hook_().attr(name); }

  template <typename Result>
  absl::StatusOr<Result> Ask(const char* method) {
    Result result{};
    absl::Status status = CallPython([&] { result = nb::cast<Result>(Method(method)()); });
    if (!status.ok()) return status;
    return result;
  }

  nb::weakref hook_;
};

}  // namespace

void BindHook(nb::module_& module) {
  nb::class_<HookCarrier>(module, "HookCarrier")
      .def_static("create", [](nb::handle hook, std::vector<std::uint64_t> limits,
                               bool by_definition, bool is_stateless, bool uses_own_group) {
        return std::make_shared<HookCarrier>(std::make_unique<PythonCommHook>(hook),
                                             HookSizing{std::move(limits), by_definition},
                                             is_stateless, uses_own_group);
      });
}

}  // namespace gradsync::internal
