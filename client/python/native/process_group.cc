#include "client/python/native/process_group.h"

#include <memory>
#include <string>
#include <utility>

#include "client/python/native/lent_memory.h"
#include "client/transport/process_group.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

// Like CallPython(), for a call into the process group. Its RuntimeError becomes a plain status,
// because the coordinator's finding, which can name a rank that died, is then raised instead.
template <typename Call>
absl::Status CallGroup(const Call& call) {
  absl::Status failure;
  GRADSYNC_RETURN_IF_ERROR(CallPython([&] {
    try {
      call();
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_RuntimeError)) throw;
      failure = absl::InternalError(nb::repr(error.value()).c_str());
    }
  }));
  return failure;
}

class PythonWork final : public ProcessGroup::Work {
 public:
  PythonWork(nb::object wait, nb::object work) : wait_(std::move(wait)), work_(std::move(work)) {}
  ~PythonWork() override {
    if (!wait_.is_valid()) return;
    const nb::gil_scoped_acquire acquire;
    Release();
  }

  absl::StatusOr<bool> Wait() override {
    bool is_done = false;
    GRADSYNC_RETURN_IF_ERROR(CallGroup([&] {
      is_done = nb::cast<bool>(wait_(work_));
      if (is_done) Release();  // This saves the destructor from taking the GIL.
    }));
    return is_done;
  }

 private:
  void Release() {
    wait_.reset();
    work_.reset();
  }

  nb::object wait_;
  nb::object work_;
};

// Calls the members of a GroupLink by name.
class PythonProcessGroup final : public ProcessGroup {
 public:
  explicit PythonProcessGroup(const nb::object& link)
      : backend_(nb::cast<std::string>(link.attr("backend"))),
        current_stream_(Shared(link.attr("current_stream"))),
        allocate_(Shared(link.attr("allocate"))),
        all_reduce_(Shared(link.attr("all_reduce"))),
        broadcast_(Shared(link.attr("broadcast"))),
        all_gather_(Shared(link.attr("all_gather"))),
        wait_(Shared(link.attr("wait"))) {}

  [[nodiscard]] std::string backend() const override { return backend_; }

  absl::StatusOr<Stream> CurrentStream() override {
    Address stream = 0;
    GRADSYNC_RETURN_IF_ERROR(CallPython([&] { stream = nb::cast<Address>((*current_stream_)()); }));
    return Pointer(stream);
  }

  // A torch.OutOfMemoryError stays pending, and reaches the script as it is.
  absl::StatusOr<FlatMemory> Allocate(DType dtype, std::int64_t count) override {
    FlatMemory memory;
    GRADSYNC_RETURN_IF_ERROR(CallPython([&] {
      LentMemory::Collect();  // What has been given back must be free before more is taken.
      nb::object tensor = (*allocate_)(dtype, count);
      const auto address = nb::cast<Address>(tensor.attr("data_ptr")());
      memory =
          LentMemory::Of(std::move(tensor), address, count * SizeOf(dtype), /*waits_for_gil=*/true);
    }));
    return memory;
  }

  absl::StatusOr<std::unique_ptr<Work>> Launch(const FlatMemory& flat,
                                               const Transfer& transfer) override {
    std::unique_ptr<Work> work;
    GRADSYNC_RETURN_IF_ERROR(CallGroup([&] {
      work = std::make_unique<PythonWork>(*wait_, Call(LentMemory::OwnerOf(flat), transfer));
    }));
    return work;
  }

 private:
  [[nodiscard]] nb::object Call(nb::handle flat, const Transfer& transfer) const {
    if (transfer.kind == Transfer::Kind::kAllReduce) {
      return (*all_reduce_)(flat, transfer.dtype, transfer.count, transfer.reduction);
    }
    if (transfer.kind == Transfer::Kind::kAllGather) return (*all_gather_)(flat, transfer.count);
    return (*broadcast_)(flat, transfer.count, transfer.root);
  }

  const std::string backend_;
  const std::shared_ptr<nb::object> current_stream_;
  const std::shared_ptr<nb::object> allocate_;
  const std::shared_ptr<nb::object> all_reduce_;
  const std::shared_ptr<nb::object> broadcast_;
  const std::shared_ptr<nb::object> all_gather_;
  const std::shared_ptr<nb::object> wait_;
};

}  // namespace

Reducer::ProcessGroups ProcessGroupsOf(nb::object link_for) {
  return [link_for = Shared(std::move(link_for))](
             Placement placement) -> absl::StatusOr<std::shared_ptr<ProcessGroup>> {
    std::shared_ptr<ProcessGroup> group;
    GRADSYNC_RETURN_IF_ERROR(CallPython([&] {
      const nb::object link = (*link_for)(placement.backend, placement.device);
      if (!link.is_none()) group = std::make_shared<PythonProcessGroup>(link);
    }));
    return group;
  };
}

}  // namespace gradsync::internal
