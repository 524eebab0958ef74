#include "client/transport/cpu_transport.h"

#include <sys/mman.h>

#include <cstdlib>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "client/transport/backend.h"
#include "client/transport/gloo/worker.h"
#include "client/transport/host_pack.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

// Saves page faults in a slot's first use, and TLB misses in every later one. Only a hint.
void PreferHugePages(void* memory, std::size_t bytes) {
  constexpr std::size_t kHugePageBytes = 2 << 20;
  if (std::align(kHugePageBytes, kHugePageBytes, memory, bytes) == nullptr) return;
  madvise(memory, bytes / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
}

struct CpuSlot final : Slot {
  [[nodiscard]] std::optional<Clock::time_point> ArrivedAt() const override { return arrived_at; }

  void Borrow(FlatMemory memory) override {
    flat = std::move(memory.data);
    capacity = memory.bytes;
  }

  // Zeroed, so that gaps between sources never send the process's old data.
  absl::Status Reserve(std::int64_t bytes) {
    if (bytes <= capacity) return absl::OkStatus();
    job.reset();
    flat.reset();
    flat.reset(static_cast<std::byte*>(std::calloc(bytes, 1)), std::free);
    if (flat == nullptr) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("cannot allocate %d bytes for a transfer", bytes));
    }
    capacity = bytes;
    PreferHugePages(flat.get(), bytes);
    return absl::OkStatus();
  }

  std::shared_ptr<std::byte> flat;
  std::int64_t capacity = 0;
  std::shared_ptr<GlooJob> job;  // The last one started.
  std::optional<Clock::time_point> arrived_at;
};

class CpuTransport final : public Transport {
 public:
  CpuTransport(const TransportOptions& options, std::unique_ptr<GlooWorker> worker)
      : member_(options.member), size_(options.size), worker_(std::move(worker)) {}

  std::unique_ptr<Slot> NewSlot() override { return std::make_unique<CpuSlot>(); }

  absl::StatusOr<Alarms> NewAlarms(std::size_t count) override {
    const auto words = std::make_shared<std::vector<std::uint32_t>>(count);
    return Alarms(words, words->data());
  }

  absl::Status Start(Slot& any_slot, const Transfer& transfer, std::span<const Segment> sources,
                     double scale, std::span<const Stream> /*producers*/) override {
    auto& slot = static_cast<CpuSlot&>(any_slot);
    if (slot.job != nullptr) GRADSYNC_RETURN_IF_ERROR(worker_->Wait(*slot.job));
    GRADSYNC_RETURN_IF_ERROR(slot.Reserve(ResultBytes(transfer, size_)));
    PackOnHost(transfer.dtype, sources, scale,
               slot.flat.get() + ContributionOffset(transfer, member_), transfer.mark);
    slot.job = std::make_shared<GlooJob>(GlooJob{.transfer = transfer, .flat = slot.flat});
    worker_->Submit(slot.job);
    return absl::OkStatus();
  }

  absl::Status Finish(Slot& any_slot, std::span<const Segment> destinations, double scale,
                      Stream /*consumer*/) override {
    auto& slot = static_cast<CpuSlot&>(any_slot);
    GRADSYNC_RETURN_IF_ERROR(worker_->Wait(*slot.job));
    slot.arrived_at = slot.job->arrived_at;
    UnpackOnHost(slot.job->transfer.dtype, slot.flat.get(), scale, destinations);
    return absl::OkStatus();
  }

  void Abort(absl::Status /*cause*/) override { worker_->Interrupt(); }

 private:
  const int member_;
  const int size_;
  const std::unique_ptr<GlooWorker> worker_;
};

absl::StatusOr<std::unique_ptr<Transport>> Connect(const TransportOptions& options,
                                                   const std::shared_ptr<Monitor>& monitor) {
  GRADSYNC_ASSIGN_OR_RETURN(auto worker, GlooWorker::Connect(options, monitor));
  return std::make_unique<CpuTransport>(options, std::move(worker));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> ConnectCpuTransport(TransportOptions options) {
  return ConnectBackend(std::move(options), Connect);
}

}  // namespace gradsync::internal
