// An interface to every CUDA call that the transports make. Its users need no CUDA header, and
// tests can substitute a double.
//
// No call here waits for the GPU, because the GPU may be stuck in a collective whose peer is dead.
#ifndef GRADSYNC_CLIENT_TRANSPORT_GPU_CUDA_API_H_
#define GRADSYNC_CLIENT_TRANSPORT_GPU_CUDA_API_H_

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/transport/gpu/kernel.h"
#include "client/transport/support/scaling.h"
#include "client/transport/transport.h"
#include "gradsync/dtype.h"

namespace gradsync::internal {

using CudaEvent = struct OpaqueCudaEvent*;
using CudaContext = struct OpaqueCudaContext*;

// One launch of the kernel that packs or unpacks.
struct CopyLaunch {
  // Calls `visit` with the function object of scalar.h that the kernel applies to each value.
  template <typename Visitor>
  void Visit(const Visitor& visit) const {
    if (narrowed && dtype == DType::kFloat16)
      return visit(Narrowing<Float16>{static_cast<float>(scale)});
    if (narrowed) return visit(Narrowing<BFloat16>{static_cast<float>(scale)});
    VisitScaling(dtype, scale, visit, /*as_numbers=*/arguments.mark != 0);
  }

  CopyDirection direction;
  DType dtype;
  double scale;
  std::int64_t tiles;  // The number of thread blocks. Must be positive.
  KernelArguments arguments;
  bool narrowed = false;  // See Transfer::narrowed.
};

// A method without a comment does what the CUDA call of similar name does. Thread-safe.
class CudaApi {
 public:
  static constexpr unsigned kStreamNonBlocking = 1;
  // The most words that LaunchWrite() takes: they must fit in a kernel's 4 KiB of arguments.
  static constexpr int kMaxWordsPerWrite = 500;

  virtual ~CudaApi() = default;

  virtual absl::StatusOr<std::string> DeviceName(int device) = 0;
  virtual absl::Status SetDevice(int device) = 0;
  // Returns the calling thread's context, or null if the thread has not chosen a device.
  virtual CudaContext CurrentContext() = 0;
  virtual void SetCurrentContext(CudaContext context) = 0;
  // Keeps the calling thread's CUDA calls from invalidating a graph capture on another thread.
  virtual absl::Status RelaxCaptureMode() = 0;

  virtual absl::StatusOr<int> HighestStreamPriority() = 0;
  virtual absl::StatusOr<Stream> CreateStream(unsigned flags, int priority) = 0;
  virtual absl::Status DestroyStream(Stream stream) = 0;
  virtual absl::StatusOr<bool> IsCapturing(Stream stream) = 0;

  virtual absl::StatusOr<CudaEvent> CreateEvent() = 0;
  virtual absl::StatusOr<CudaEvent> CreateTimedEvent() = 0;
  // Both events must come from CreateTimedEvent(), and be complete.
  virtual absl::StatusOr<float> MillisecondsBetween(CudaEvent start, CudaEvent end) = 0;
  virtual absl::Status DestroyEvent(CudaEvent event) = 0;
  virtual absl::Status RecordEvent(CudaEvent event, Stream stream) = 0;
  virtual absl::Status StreamWaitEvent(Stream stream, CudaEvent event) = 0;
  virtual absl::StatusOr<bool> IsComplete(CudaEvent event) = 0;

  virtual absl::StatusOr<void*> MallocAsync(std::int64_t bytes, Stream stream) = 0;
  virtual absl::Status FreeAsync(void* memory, Stream stream) = 0;
  // Allocates host memory that every GPU can address. There is no call to free that memory, because
  // cudaFreeHost would wait for the GPU.
  virtual absl::StatusOr<void*> MallocPinned(std::int64_t bytes) = 0;

  // Loads all our kernels now. Otherwise CUDA loads each at its first launch, which may wait for
  // the GPU.
  virtual absl::Status LoadKernels() = 0;
  // Queues a kernel that runs CopyTile() from kernel.h on every tile.
  virtual absl::Status LaunchCopy(const CopyLaunch& launch, Stream stream) = 0;
  // Queues a kernel that stores `words` at the device address `to`. The words travel as the
  // kernel's arguments, so the caller may free them on return.
  virtual absl::Status LaunchWrite(std::span<const std::int64_t> words, std::int64_t* to,
                                   Stream stream) = 0;
};

// Returns the real CUDA, which lives as long as the process. Fails with FAILED_PRECONDITION if this
// build has no CUDA, or if the host has no driver or no GPU.
absl::StatusOr<CudaApi*> LoadCuda();

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_GPU_CUDA_API_H_
