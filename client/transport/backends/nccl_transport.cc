#include "client/transport/backends/nccl_transport.h"

#include <functional>
#include <utility>

#include "client/transport/gpu/staging.h"
#include "client/transport/nccl/worker_thread.h"
#include "client/transport/support/backend.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

struct NcclSlot final : Slot {
  [[nodiscard]] std::optional<Clock::time_point> ArrivedAt() const override { return std::nullopt; }

  void Borrow(FlatMemory memory) override { staging->Borrow(std::move(memory)); }

  std::shared_ptr<Staging> staging;
  std::shared_ptr<NcclTask> task;  // The task of the transfer that was started last.
};

class NcclTransport final : public Transport {
 public:
  NcclTransport(TransportOptions options, std::shared_ptr<Monitor> monitor,
                std::shared_ptr<Device> device, std::unique_ptr<NcclWorkerThread> worker)
      : options_(std::move(options)),
        monitor_(std::move(monitor)),
        device_(std::move(device)),
        worker_(std::move(worker)) {}

  // Runs a large all-reduce, a small one and a broadcast. NCCL chooses an algorithm by a
  // collective's kind and size, and connects the peers when an algorithm is first used. Doing that
  // here keeps the delay, and any network error, out of the first step.
  absl::Status WarmUp() {
    const std::unique_ptr<Slot> slot = NewSlot();
    for (const Transfer& transfer : {Transfer{.dtype = DType::kFloat32, .count = 1 << 20},
                                     Transfer{.dtype = DType::kFloat32, .count = 1},
                                     Transfer{.kind = Transfer::Kind::kBroadcast, .count = 1}}) {
      const Segment zeros = {.count = transfer.count};
      GRADSYNC_RETURN_IF_ERROR(Start(*slot, transfer, {&zeros, 1}, 1, {}));
    }
    return worker_->AwaitCompletion(*static_cast<NcclSlot&>(*slot).task);
  }

  absl::StatusOr<NonFiniteFlags> NewNonFiniteFlags(std::size_t count) override {
    return NewPinnedFlags(device_, count);
  }

  std::unique_ptr<Slot> NewSlot() override {
    auto slot = std::make_unique<NcclSlot>();
    slot->staging =
        std::make_shared<Staging>(device_, MemoryKind::kDevice, options_.member, options_.size);
    return slot;
  }

  // Packing is queued by the caller's thread, on the pack stream instead of NCCL's stream. So it
  // overlaps the previous collective, and the worker's queue holds no pointer to the caller's
  // tensors.
  absl::Status Start(Slot& any_slot, const Transfer& transfer, std::span<const Segment> sources,
                     double scale, std::span<const Stream> producers) override {
    auto& slot = static_cast<NcclSlot&>(any_slot);
    if (slot.task != nullptr) GRADSYNC_RETURN_IF_ERROR(worker_->AwaitLaunch(*slot.task));
    GRADSYNC_RETURN_IF_ERROR(slot.staging->Pack(transfer, sources, scale, producers));
    slot.task = std::make_shared<NcclTask>(NcclTask{.transfer = transfer, .staging = slot.staging});
    worker_->Submit(slot.task);
    return absl::OkStatus();
  }

  absl::Status Finish(Slot& any_slot, std::span<const Segment> destinations, double scale,
                      Stream consumer) override {
    auto& slot = static_cast<NcclSlot&>(any_slot);
    GRADSYNC_RETURN_IF_ERROR(worker_->AwaitCompletion(*slot.task));
    return slot.staging->Unpack(destinations, scale, consumer);
  }

  // A member that has failed never comes to this exchange, and only such a member aborts.
  absl::Status Confirm() override {
    if (options_.size == 1) return absl::OkStatus();
    const absl::Status status = options_.exchange("").status();
    return status.ok() ? status : monitor_->Abort(status);
  }

  // Nothing is left to do: recording the failure in the monitor has woken the worker, which aborts
  // the communicator.
  void Abort(absl::Status /*cause*/) override {}

 private:
  const TransportOptions options_;
  const std::shared_ptr<Monitor> monitor_;
  const std::shared_ptr<Device> device_;
  const std::unique_ptr<NcclWorkerThread> worker_;
};

absl::StatusOr<std::unique_ptr<Transport>> ConnectOverNccl(
    CudaApi& cuda, const NcclApi& nccl, const TransportOptions& options,
    const std::shared_ptr<Monitor>& monitor) {
  GRADSYNC_ASSIGN_OR_RETURN(auto device, Device::Open(cuda, options.device));
  GRADSYNC_ASSIGN_OR_RETURN(auto worker, NcclWorkerThread::Connect(options, monitor, device, nccl));
  auto transport =
      std::make_unique<NcclTransport>(options, monitor, std::move(device), std::move(worker));
  GRADSYNC_RETURN_IF_ERROR(transport->WarmUp());
  return transport;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> ConnectNcclTransport(TransportOptions options,
                                                                CudaApi& cuda,
                                                                const NcclApi& nccl) {
  return ConnectBackend(std::move(options), std::bind_front(ConnectOverNccl, std::ref(cuda), nccl));
}

}  // namespace gradsync::internal
