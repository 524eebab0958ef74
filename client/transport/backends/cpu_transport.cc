#include "client/transport/backends/cpu_transport.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "client/transport/backends/hierarchy.h"
#include "client/transport/backends/process_group_transport.h"
#include "client/transport/gloo/mesh.h"
#include "client/transport/gloo/worker_thread.h"
#include "client/transport/host/pack.h"
#include "client/transport/shm/hosts.h"
#include "client/transport/support/backend.h"
#include "client/transport/support/flat_array.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

// Asks the kernel to back `memory` with huge pages, which saves page faults in a slot's first
// transfer and TLB misses in later ones. The kernel may ignore the request.
void PreferHugePages(void* memory, std::size_t bytes) {
  constexpr std::size_t kHugePageBytes = 2 << 20;
  if (std::align(kHugePageBytes, kHugePageBytes, memory, bytes) == nullptr) return;
  madvise(memory, bytes / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
}

// Allocates zeroed memory, or returns null if there is not enough. A large block is mapped outside
// the heap. In the heap it would lie among a backward's short-lived tensors, and keep the heap from
// shrinking after those are freed.
std::shared_ptr<std::byte> ZeroedMemory(std::size_t bytes) {
  constexpr std::size_t kSmallestMapped = 128 << 10;
  if (bytes < kSmallestMapped) return {static_cast<std::byte*>(std::calloc(bytes, 1)), std::free};
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  PreferHugePages(memory, bytes);
  return {static_cast<std::byte*>(memory), [bytes](std::byte* mapped) { munmap(mapped, bytes); }};
}

struct CpuSlot final : Slot {
  [[nodiscard]] std::optional<Clock::time_point> ArrivedAt() const override { return arrived_at; }

  void Borrow(FlatMemory memory) override {
    flat = std::move(memory.data);
    capacity = memory.bytes;
  }

  // Makes the flat array at least `bytes` long. New memory is zeroed, so that the gaps between
  // sources never send this process's old data to peers.
  absl::Status Grow(std::int64_t bytes) {
    if (bytes <= capacity) return absl::OkStatus();
    task.reset();
    flat.reset();
    flat = ZeroedMemory(bytes);
    if (flat == nullptr) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("cannot allocate %d bytes for a transfer", bytes));
    }
    capacity = bytes;
    return absl::OkStatus();
  }

  std::shared_ptr<std::byte> flat;
  std::int64_t capacity = 0;
  // The transfer that was started last, and the task that runs it.
  Transfer transfer;
  std::shared_ptr<GlooTask> task;
  std::optional<Clock::time_point> arrived_at;
};

class CpuTransport final : public Transport {
 public:
  CpuTransport(const TransportOptions& options, const Hosts& hosts, std::shared_ptr<Ring> ring,
               std::unique_ptr<GlooWorkerThread> worker, std::shared_ptr<Monitor> monitor)
      : member_(options.member),
        size_(options.size),
        route_{ring != nullptr, ring == nullptr || hosts.members.size() > 1, hosts.obstacle},
        monitor_(std::move(monitor)),
        ring_(std::move(ring)),
        worker_(std::move(worker)) {
    if (ring_ != nullptr) hierarchy_.emplace(hosts.members, member_, ring_);
  }

  // Aborts first, because the worker's destructor joins a thread that may be asleep in the ring.
  ~CpuTransport() override {
    monitor_->StopReporting();
    Abort(monitor_->Abort(absl::CancelledError("the transport was destroyed")));
  }

  std::unique_ptr<Slot> NewSlot() override { return std::make_unique<CpuSlot>(); }

  absl::StatusOr<NonFiniteFlags> NewNonFiniteFlags(std::size_t count) override {
    return NewHostFlags(count);
  }

  absl::Status Start(Slot& any_slot, const Transfer& transfer, std::span<const Segment> sources,
                     double scale, std::span<const Stream> /*producers*/) override {
    auto& slot = static_cast<CpuSlot&>(any_slot);
    if (slot.task != nullptr) GRADSYNC_RETURN_IF_ERROR(worker_->Wait(*slot.task));
    GRADSYNC_RETURN_IF_ERROR(slot.Grow(ResultBytes(transfer, size_)));
    PackOnHost(transfer.dtype, sources, scale,
               slot.flat.get() + ContributionOffset(transfer, member_), transfer.mark,
               {.narrowed = transfer.narrowed});
    slot.transfer = transfer;
    slot.task = std::make_shared<GlooTask>(hierarchy_ ? hierarchy_->TaskFor(transfer, slot.flat)
                                                      : GlooTask{transfer, slot.flat});
    last_task_ = slot.task;
    worker_->Submit(slot.task);
    return absl::OkStatus();
  }

  absl::Status Finish(Slot& any_slot, std::span<const Segment> destinations, double scale,
                      Stream /*consumer*/) override {
    auto& slot = static_cast<CpuSlot&>(any_slot);
    GRADSYNC_RETURN_IF_ERROR(worker_->Wait(*slot.task));
    slot.arrived_at = slot.task->arrived_at;
    UnpackOnHost(slot.transfer.dtype, slot.flat.get(), scale, destinations,
                 {.narrowed = slot.transfer.narrowed});
    return absl::OkStatus();
  }

  // When all members share one host, the tensors stream through the ring on the caller's thread,
  // with no flat array. A source whose elements may share memory (an expanded tensor) cannot go
  // that way, because the ring writes early results while it still reads later elements.
  absl::Status Run(Slot& slot, const Transfer& transfer, const TransferTensors& tensors,
                   Stream stream) override {
    if (!route_.is_direct() ||
        std::ranges::any_of(tensors.sources, MayOverlapItself, &Segment::layout)) {
      return Transport::Run(slot, transfer, tensors, stream);
    }
    // Only one thread may use the ring at a time, so wait for the worker's last task. If that task
    // no longer exists it is complete, because the worker owns a share of each unfinished task.
    if (const auto task = last_task_.lock()) GRADSYNC_RETURN_IF_ERROR(worker_->Wait(*task));
    return ring_->Run(transfer, tensors, Ring::Thread::kCaller);
  }

  [[nodiscard]] Route route() const override { return route_; }

  void Abort(absl::Status /*cause*/) override {
    worker_->Interrupt();
    if (ring_ != nullptr) ring_->Leave();
  }

 private:
  const int member_;
  const int size_;
  const Route route_;
  const std::shared_ptr<Monitor> monitor_;
  const std::shared_ptr<Ring> ring_;  // Null if the members share no memory.
  std::optional<Hierarchy> hierarchy_;
  const std::unique_ptr<GlooWorkerThread> worker_;
  std::weak_ptr<GlooTask> last_task_;
};

absl::StatusOr<std::unique_ptr<Transport>> Connect(const TransportOptions& options,
                                                   const std::shared_ptr<Monitor>& monitor) {
  GRADSYNC_ASSIGN_OR_RETURN(Hosts hosts, ShareMemory(options, *monitor, HasGloo(), Ring::BytesFor));
  if (hosts.region == nullptr && options.process_group != nullptr) {
    return NewHostProcessGroupBackend(options, monitor, std::move(hosts.obstacle));
  }
  std::shared_ptr<Ring> ring;
  if (hosts.region != nullptr) {
    ring = std::make_shared<Ring>(std::move(hosts.region), hosts.members[hosts.own_host],
                                  hosts.local_index, options.timeout, monitor);
  }
  // Only the first member of each host takes part in Gloo's connections.
  std::vector<int> first_members;
  first_members.reserve(hosts.members.size());
  for (const std::vector<int>& members : hosts.members) first_members.push_back(members.front());
  GRADSYNC_ASSIGN_OR_RETURN(auto worker,
                            GlooWorkerThread::Connect(options, std::move(first_members), monitor));
  return std::make_unique<CpuTransport>(options, hosts, std::move(ring), std::move(worker),
                                        monitor);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> ConnectCpuTransport(TransportOptions options) {
  return ConnectBackend(std::move(options), Connect);
}

}  // namespace gradsync::internal
