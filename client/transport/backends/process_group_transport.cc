#include "client/transport/backends/process_group_transport.h"

#include <optional>
#include <utility>
#include <vector>

#include "client/transport/gpu/staging.h"
#include "client/transport/host/pack.h"
#include "client/transport/process_group.h"
#include "client/transport/support/backend.h"
#include "client/transport/support/flat_array.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

// What a transport and its slots share.
struct GroupContext {
  std::shared_ptr<ProcessGroup> group;
  std::shared_ptr<Monitor> monitor;
  std::shared_ptr<Device> device;  // Null for host memory.
  int member;
  int size;
};

class ProcessGroupSlot final : public Slot {
 public:
  explicit ProcessGroupSlot(const GroupContext& context) : context_(context) {
    if (context.device == nullptr) return;
    staging_.emplace(context.device, context.member, context.size,
                     [this](std::int64_t bytes) { return group().Allocate(DType::kUInt8, bytes); });
  }

  [[nodiscard]] std::optional<Clock::time_point> ArrivedAt() const override { return std::nullopt; }

  void Borrow(FlatMemory memory) override { flat_ = std::move(memory); }

  absl::Status Reserve(const Transfer& transfer) override {
    if (ResultBytes(transfer, context_.size) > flat_.bytes) {
      // The old array goes first, so that the two are never allocated together.
      GRADSYNC_RETURN_IF_ERROR(AwaitWork());
      flat_ = {};
      if (staging_) GRADSYNC_RETURN_IF_ERROR(staging_->BorrowOn({}, nullptr));
      GRADSYNC_ASSIGN_OR_RETURN(
          flat_, group().Allocate(transfer.dtype, ResultCount(transfer, context_.size)));
    }
    if (!staging_ || staging_->borrowed() == flat_.data.get()) return absl::OkStatus();
    GRADSYNC_ASSIGN_OR_RETURN(Stream stream, group().CurrentStream());
    return staging_->BorrowOn(flat_, stream);
  }

  absl::Status Start(const Transfer& transfer, std::span<const Segment> sources, double scale,
                     std::span<const Stream> producers) {
    GRADSYNC_RETURN_IF_ERROR(AwaitWork());
    GRADSYNC_RETURN_IF_ERROR(Reserve(transfer));
    transfer_ = transfer;
    if (transfer.count == 0) return absl::OkStatus();
    if (staging_) {
      // The process group orders its collective after the current stream, so packing runs there.
      GRADSYNC_ASSIGN_OR_RETURN(Stream stream, group().CurrentStream());
      GRADSYNC_RETURN_IF_ERROR(staging_->PackOn(stream, transfer, sources, scale, producers));
    } else {
      PackOnHost(transfer.dtype, sources, scale,
                 flat_.data.get() + ContributionOffset(transfer, context_.member), transfer.mark,
                 {.narrowed = transfer.narrowed});
    }
    GRADSYNC_ASSIGN_OR_RETURN(work_, group().Launch(flat_, transfer));
    return absl::OkStatus();
  }

  absl::Status Finish(std::span<const Segment> destinations, double scale, Stream consumer) {
    GRADSYNC_RETURN_IF_ERROR(AwaitWork());
    if (transfer_.count == 0) return absl::OkStatus();
    if (staging_) return staging_->Unpack(destinations, scale, consumer);
    UnpackOnHost(transfer_.dtype, flat_.data.get(), scale, destinations,
                 {.narrowed = transfer_.narrowed});
    return absl::OkStatus();
  }

 private:
  [[nodiscard]] ProcessGroup& group() const { return *context_.group; }

  absl::Status AwaitWork() {
    while (work_ != nullptr) {
      GRADSYNC_ASSIGN_OR_RETURN(const bool is_done, work_->Wait());
      if (is_done) work_.reset();
      // A collective that was aborted can look complete, so the failure is checked in either case.
      GRADSYNC_RETURN_IF_ERROR(is_done ? context_.monitor->status() : context_.monitor->Poll());
    }
    return absl::OkStatus();
  }

  const GroupContext& context_;
  FlatMemory flat_;
  std::optional<Staging> staging_;  // Only on a GPU.
  Transfer transfer_;               // The one that was started last.
  std::unique_ptr<ProcessGroup::Work> work_;
};

class ProcessGroupTransport final : public Transport {
 public:
  ProcessGroupTransport(const TransportOptions& options, std::shared_ptr<Monitor> monitor,
                        std::shared_ptr<Device> device, std::string obstacle)
      : context_{options.process_group, std::move(monitor), std::move(device), options.member,
                 options.size},
        route_{.obstacle = std::move(obstacle), .process_group = context_.group->backend()} {}

  std::unique_ptr<Slot> NewSlot() override { return std::make_unique<ProcessGroupSlot>(context_); }

  absl::StatusOr<NonFiniteFlags> NewNonFiniteFlags(std::size_t count) override {
    return context_.device ? NewPinnedFlags(context_.device, count) : NewHostFlags(count);
  }

  absl::Status Start(Slot& slot, const Transfer& transfer, std::span<const Segment> sources,
                     double scale, std::span<const Stream> producers) override {
    return static_cast<ProcessGroupSlot&>(slot).Start(transfer, sources, scale, producers);
  }

  absl::Status Finish(Slot& slot, std::span<const Segment> destinations, double scale,
                      Stream consumer) override {
    return static_cast<ProcessGroupSlot&>(slot).Finish(destinations, scale, consumer);
  }

  [[nodiscard]] Route route() const override { return route_; }

  // A waiting caller sees the failure in the monitor. The process group is the script's, and
  // carries its other collectives too, so the framework's glue aborts that.
  void Abort(absl::Status /*cause*/) override {}

 private:
  const GroupContext context_;
  const Route route_;
};

}  // namespace

std::unique_ptr<Transport> NewHostProcessGroupBackend(const TransportOptions& options,
                                                      std::shared_ptr<Monitor> monitor,
                                                      std::string obstacle) {
  return std::make_unique<ProcessGroupTransport>(options, std::move(monitor), nullptr,
                                                 std::move(obstacle));
}

absl::StatusOr<std::unique_ptr<Transport>> ConnectGpuProcessGroupTransport(TransportOptions options,
                                                                           CudaApi& cuda) {
  const auto connect =
      [&](const TransportOptions& checked,
          const std::shared_ptr<Monitor>& monitor) -> absl::StatusOr<std::unique_ptr<Transport>> {
    GRADSYNC_ASSIGN_OR_RETURN(auto device, Device::Open(cuda, checked.device));
    return std::make_unique<ProcessGroupTransport>(checked, monitor, std::move(device), "");
  };
  return ConnectBackend(std::move(options), connect);
}

}  // namespace gradsync::internal
