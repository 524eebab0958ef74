// The kernels write and read the pinned flat array directly, so the GPU holds no second copy of the
// data.
#include "client/transport/backends/staged_transport.h"

#include <functional>
#include <utility>

#include "absl/strings/str_format.h"
#include "client/transport/gloo/worker_thread.h"
#include "client/transport/gpu/staging.h"
#include "client/transport/support/backend.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

constexpr std::chrono::microseconds kEventPollInterval{100};

struct StagedSlot final : Slot {
  [[nodiscard]] std::optional<Clock::time_point> ArrivedAt() const override { return arrived_at; }

  std::shared_ptr<Staging> staging;
  std::shared_ptr<GlooTask> task;  // The task of the transfer that was started last.
  std::optional<Clock::time_point> arrived_at;
};

// Waits until the GPU has packed the flat array. Runs on the Gloo worker's thread.
absl::Status AwaitPacked(const Device& device, const Staging& staging, Monitor& monitor,
                         std::chrono::milliseconds timeout) {
  GRADSYNC_RETURN_IF_ERROR(device.AdoptThread());
  const Clock::time_point deadline = Clock::now() + timeout;
  do {
    GRADSYNC_ASSIGN_OR_RETURN(const bool packed, staging.IsIdle());
    if (packed) return absl::OkStatus();
    GRADSYNC_RETURN_IF_ERROR(monitor.Pause(kEventPollInterval));
  } while (Clock::now() < deadline);
  return absl::DeadlineExceededError(
      absl::StrFormat("waited %d ms for this member's GPU to produce its data", timeout.count()));
}

class StagedTransport final : public Transport {
 public:
  StagedTransport(const TransportOptions& options, std::shared_ptr<Monitor> monitor,
                  std::shared_ptr<Device> device, std::unique_ptr<GlooWorkerThread> worker)
      : member_(options.member),
        size_(options.size),
        timeout_(options.timeout),
        monitor_(std::move(monitor)),
        device_(std::move(device)),
        worker_(std::move(worker)) {}

  absl::StatusOr<NonFiniteFlags> NewNonFiniteFlags(std::size_t count) override {
    return NewPinnedFlags(device_, count);
  }

  std::unique_ptr<Slot> NewSlot() override {
    auto slot = std::make_unique<StagedSlot>();
    slot->staging = std::make_shared<Staging>(device_, MemoryKind::kPinned, member_, size_);
    return slot;
  }

  absl::Status Start(Slot& any_slot, const Transfer& transfer, std::span<const Segment> sources,
                     double scale, std::span<const Stream> producers) override {
    auto& slot = static_cast<StagedSlot&>(any_slot);
    if (slot.task != nullptr) GRADSYNC_RETURN_IF_ERROR(worker_->Wait(*slot.task));
    GRADSYNC_RETURN_IF_ERROR(slot.staging->Pack(transfer, sources, scale, producers));
    slot.task = std::make_shared<GlooTask>(
        GlooTask{.transfer = transfer,
                 .flat = std::shared_ptr<std::byte>(slot.staging, slot.staging->flat()),
                 .around = [device = device_, staging = slot.staging, monitor = monitor_,
                            timeout = timeout_](GlooTask::Collective collective) {
                   GRADSYNC_RETURN_IF_ERROR(AwaitPacked(*device, *staging, *monitor, timeout));
                   return collective();
                 }});
    worker_->Submit(slot.task);
    return absl::OkStatus();
  }

  absl::Status Finish(Slot& any_slot, std::span<const Segment> destinations, double scale,
                      Stream consumer) override {
    auto& slot = static_cast<StagedSlot&>(any_slot);
    GRADSYNC_RETURN_IF_ERROR(worker_->Wait(*slot.task));
    slot.arrived_at = slot.task->arrived_at;
    return slot.staging->Unpack(destinations, scale, consumer);
  }

  void Abort(absl::Status /*cause*/) override { worker_->Interrupt(); }

 private:
  const int member_;
  const int size_;
  const std::chrono::milliseconds timeout_;
  const std::shared_ptr<Monitor> monitor_;
  const std::shared_ptr<Device> device_;
  const std::unique_ptr<GlooWorkerThread> worker_;
};

absl::StatusOr<std::unique_ptr<Transport>> ConnectStaged(CudaApi& cuda,
                                                         const TransportOptions& options,
                                                         const std::shared_ptr<Monitor>& monitor) {
  GRADSYNC_ASSIGN_OR_RETURN(auto device, Device::Open(cuda, options.device));
  GRADSYNC_ASSIGN_OR_RETURN(auto worker, GlooWorkerThread::Connect(options, monitor));
  return std::make_unique<StagedTransport>(options, monitor, std::move(device), std::move(worker));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> ConnectStagedTransport(TransportOptions options,
                                                                  CudaApi& cuda) {
  return ConnectBackend(std::move(options), std::bind_front(ConnectStaged, std::ref(cuda)));
}

}  // namespace gradsync::internal
