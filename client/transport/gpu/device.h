// One GPU, as a transport uses it.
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

// Must be given back with Device::Release().
struct GpuBuffer {
  MemoryKind kind = MemoryKind::kDevice;
  std::byte* data = nullptr;
  std::int64_t capacity = 0;
};

// Shared by a transport, its slots and its thread. Thread-safe, except for AwaitProducers().
class Device {
 public:
  // Fails with FAILED_PRECONDITION if there is no such GPU, or our kernels cannot run on it.
  static absl::StatusOr<std::shared_ptr<Device>> Open(CudaApi& cuda, int ordinal);

  Device(CudaApi& cuda, int ordinal) : cuda_(cuda), ordinal_(ordinal) {}
  ~Device();

  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  [[nodiscard]] CudaApi& cuda() const { return cuda_; }
  [[nodiscard]] Stream pack_stream() const { return pack_stream_; }

  // Runs `work` with this GPU current, then restores the thread's own choice. The methods below
  // need this, or AdoptThread().
  absl::Status Use(absl::FunctionRef<absl::Status()> work) const;

  // Makes this GPU current for good, on a thread of ours.
  absl::Status AdoptThread() const;

  // A stream of the highest priority that does not synchronise with the default stream.
  absl::StatusOr<Stream> CreateStream() const;

  // Fails with UNIMPLEMENTED if `stream` is being captured into a CUDA graph.
  absl::Status RefuseCapture(Stream stream) const;

  // Has the pack stream wait for the work now queued on `producers`.
  absl::Status AwaitProducers(std::span<const Stream> producers);

  // Makes `buffer` hold at least `bytes` for work queued on `stream`. It may lose its contents.
  // Neither call waits for the GPU; all earlier use of `buffer` must precede the end of `stream`.
  absl::Status Reserve(GpuBuffer& buffer, std::int64_t bytes, Stream stream) const;
  absl::Status Release(GpuBuffer& buffer, Stream stream) const;

 private:
  CudaApi& cuda_;
  const int ordinal_;
  Stream pack_stream_ = nullptr;
  CudaEvent produced_ = nullptr;
};

// For Transport::NewAlarms().
absl::StatusOr<NonFiniteFlags> PinnedAlarms(const std::shared_ptr<Device>& device,
                                            std::size_t count);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_GPU_DEVICE_H_
