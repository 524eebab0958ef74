// A transport's handle on one GPU: it makes the GPU current, owns the stream on which packing runs,
// and allocates memory without waiting for the GPU.
#ifndef GRADSYNC_CLIENT_TRANSPORT_GPU_DEVICE_H_
#define GRADSYNC_CLIENT_TRANSPORT_GPU_DEVICE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/transport/gpu/cuda_api.h"

namespace gradsync::internal {

enum class MemoryKind : std::uint8_t { kDevice, kPinned };

// A block of device memory or pinned host memory. It has no destructor: its owner must pass it to
// Device::Release().
struct GpuBuffer {
  MemoryKind kind = MemoryKind::kDevice;
  std::byte* data = nullptr;
  std::int64_t capacity = 0;
};

// Shared by a transport, its slots and its thread. Thread-safe, except for AwaitProducers().
class Device {
 public:
  // Loads the kernels and creates the pack stream. Fails with FAILED_PRECONDITION if there is no
  // such GPU, or if our kernels cannot run on it.
  static absl::StatusOr<std::shared_ptr<Device>> Open(CudaApi& cuda, int ordinal);

  // Makes a Device without kernels or a pack stream. Transports use Open() instead.
  Device(CudaApi& cuda, int ordinal) : cuda_(cuda), ordinal_(ordinal) {}
  ~Device();

  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  [[nodiscard]] CudaApi& cuda() const { return cuda_; }
  [[nodiscard]] Stream pack_stream() const { return pack_stream_; }

  // Runs `work` with this GPU as the thread's current device, and then restores the previous one.
  // The methods after AdoptThread() must be called inside Use(), or on an adopted thread.
  absl::Status Use(absl::FunctionRef<absl::Status()> work) const;

  // Makes this GPU the calling thread's current device permanently. Only for gradsync's own
  // threads.
  absl::Status AdoptThread() const;

  // Creates a stream of the highest priority that does not synchronise with the default stream.
  absl::StatusOr<Stream> CreateStream() const;

  // Fails with UNIMPLEMENTED if `stream` is being captured into a CUDA graph.
  absl::Status RefuseCapture(Stream stream) const;

  // Makes `stream` wait for the work that is now queued on `producers`.
  absl::Status AwaitProducers(Stream stream, std::span<const Stream> producers);

  // Reserve() makes `buffer` at least `bytes` long for work queued on `stream`, and may discard its
  // contents. Release() gives the memory back. Neither waits for the GPU, so the caller must
  // already have ordered `stream` after every earlier use of `buffer`.
  absl::Status Reserve(GpuBuffer& buffer, std::int64_t bytes, Stream stream) const;
  absl::Status Release(GpuBuffer& buffer, Stream stream) const;

 private:
  CudaApi& cuda_;
  const int ordinal_;
  Stream pack_stream_ = nullptr;
  CudaEvent produced_ = nullptr;
};

// Implements Transport::NewNonFiniteFlags() for a GPU. The flags lie in pinned host memory, so a
// kernel can set them directly and the host can read them without a copy.
absl::StatusOr<NonFiniteFlags> NewPinnedFlags(const std::shared_ptr<Device>& device,
                                              std::size_t count);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_GPU_DEVICE_H_
