#include "client/transport/gpu/device.h"

#include <bit>
#include <cstring>
#include <map>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "common/mutex.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

// The process's unused blocks of pinned memory. Blocks are reused but never freed, because
// cudaFreeHost waits for every running kernel.
class PinnedPool {
 public:
  static PinnedPool& Get() {
    static auto* const pool = new PinnedPool;
    return *pool;
  }

  // Returns a pooled block of exactly `capacity` bytes that no GPU still uses, or else a new block.
  absl::StatusOr<void*> Take(CudaApi& cuda, std::int64_t capacity) {
    const MutexLock lock(mutex_);
    for (auto [it, end] = blocks_.equal_range(capacity); it != end; ++it) {
      const Block block = it->second;
      GRADSYNC_ASSIGN_OR_RETURN(const bool unused, cuda.IsComplete(block.last_use));
      if (!unused) continue;
      GRADSYNC_RETURN_IF_ERROR(cuda.DestroyEvent(block.last_use));
      blocks_.erase(it);
      return block.data;
    }
    return cuda.MallocPinned(capacity);
  }

  // Adds `buffer` to the pool. It can be taken again once the work now queued on `stream` is done.
  absl::Status Give(CudaApi& cuda, const GpuBuffer& buffer, Stream stream) {
    GRADSYNC_ASSIGN_OR_RETURN(CudaEvent last_use, cuda.CreateEvent());
    GRADSYNC_RETURN_IF_ERROR(cuda.RecordEvent(last_use, stream));
    const MutexLock lock(mutex_);
    blocks_.emplace(buffer.capacity, Block{buffer.data, last_use});
    return absl::OkStatus();
  }

 private:
  struct Block {
    void* data;
    CudaEvent last_use;
  };

  Mutex mutex_;
  std::multimap<std::int64_t, Block> blocks_ ABSL_GUARDED_BY(mutex_);  // By capacity.
};

}  // namespace

absl::StatusOr<std::shared_ptr<Device>> Device::Open(CudaApi& cuda, int ordinal) {
  if (const absl::Status status = cuda.DeviceName(ordinal).status(); !status.ok()) {
    return absl::FailedPreconditionError(
        absl::StrFormat("there is no GPU %d: %s", ordinal, status.message()));
  }
  auto device = std::make_shared<Device>(cuda, ordinal);
  GRADSYNC_RETURN_IF_ERROR(device->Use([&] {
    GRADSYNC_RETURN_IF_ERROR(cuda.LoadKernels());
    GRADSYNC_ASSIGN_OR_RETURN(device->pack_stream_, device->CreateStream());
    GRADSYNC_ASSIGN_OR_RETURN(device->produced_, cuda.CreateEvent());
    return absl::OkStatus();
  }));
  return device;
}

// The event and the stream can be destroyed at once: CUDA keeps both until their queued work is
// done.
Device::~Device() {
  Use([&] {
    if (produced_ != nullptr) GRADSYNC_RETURN_IF_ERROR(cuda_.DestroyEvent(produced_));
    return pack_stream_ == nullptr ? absl::OkStatus() : cuda_.DestroyStream(pack_stream_);
  }).IgnoreError();
}

// Restores the thread's context instead of its device ordinal. A thread that never chose a device
// reports ordinal 0, and cudaSetDevice(0) would create a context on GPU 0 in every rank.
absl::Status Device::Use(absl::FunctionRef<absl::Status()> work) const {
  const absl::Cleanup restore = [this, original = cuda_.CurrentContext()] {
    cuda_.SetCurrentContext(original);
  };
  GRADSYNC_RETURN_IF_ERROR(cuda_.SetDevice(ordinal_));
  return work();
}

absl::Status Device::AdoptThread() const {
  GRADSYNC_RETURN_IF_ERROR(cuda_.SetDevice(ordinal_));
  return cuda_.RelaxCaptureMode();
}

absl::StatusOr<Stream> Device::CreateStream() const {
  GRADSYNC_ASSIGN_OR_RETURN(const int priority, cuda_.HighestStreamPriority());
  return cuda_.CreateStream(CudaApi::kStreamNonBlocking, priority);
}

absl::Status Device::RefuseCapture(Stream stream) const {
  GRADSYNC_ASSIGN_OR_RETURN(const bool capturing, cuda_.IsCapturing(stream));
  if (!capturing) return absl::OkStatus();
  return absl::UnimplementedError(
      "CUDA graph capture is not supported: a replay would bypass gradsync. Synchronise gradients "
      "outside the captured region");
}

absl::Status Device::AwaitProducers(Stream stream, std::span<const Stream> producers) {
  for (Stream producer : producers) {
    GRADSYNC_RETURN_IF_ERROR(RefuseCapture(producer));
    if (producer == stream) continue;
    GRADSYNC_RETURN_IF_ERROR(cuda_.RecordEvent(produced_, producer));
    GRADSYNC_RETURN_IF_ERROR(cuda_.StreamWaitEvent(stream, produced_));
  }
  return absl::OkStatus();
}

absl::Status Device::Reserve(GpuBuffer& buffer, std::int64_t bytes, Stream stream) const {
  if (bytes <= buffer.capacity) return absl::OkStatus();
  GRADSYNC_RETURN_IF_ERROR(Release(buffer, stream));
  const bool pinned = buffer.kind == MemoryKind::kPinned;
  // Rounding up to a power of two leaves few distinct sizes, so the pool can reuse its blocks.
  if (pinned) bytes = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(bytes)));
  GRADSYNC_ASSIGN_OR_RETURN(
      void* data, pinned ? PinnedPool::Get().Take(cuda_, bytes) : cuda_.MallocAsync(bytes, stream));
  buffer.data = static_cast<std::byte*>(data);
  buffer.capacity = bytes;
  return absl::OkStatus();
}

absl::Status Device::Release(GpuBuffer& buffer, Stream stream) const {
  const GpuBuffer released = std::exchange(buffer, GpuBuffer{.kind = buffer.kind});
  if (released.data == nullptr) return absl::OkStatus();
  if (released.kind == MemoryKind::kPinned) return PinnedPool::Get().Give(cuda_, released, stream);
  return cuda_.FreeAsync(released.data, stream);
}

absl::StatusOr<NonFiniteFlags> NewPinnedFlags(const std::shared_ptr<Device>& device,
                                              std::size_t count) {
  GpuBuffer buffer{.kind = MemoryKind::kPinned};
  const auto bytes = static_cast<std::int64_t>(count * sizeof(std::uint32_t));
  GRADSYNC_RETURN_IF_ERROR(
      device->Use([&] { return device->Reserve(buffer, bytes, device->pack_stream()); }));
  std::memset(buffer.data, 0, bytes);
  return NonFiniteFlags(reinterpret_cast<std::uint32_t*>(buffer.data),
                        [device, buffer](std::uint32_t* /*words*/) mutable {
                          const auto release = [&] {
                            return device->Release(buffer, device->pack_stream());
                          };
                          device->Use(release).IgnoreError();
                        });
}

}  // namespace gradsync::internal
