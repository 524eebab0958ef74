// Every CUDA call that the transports make. They need no CUDA header, and tests can put a double
// behind them. Nothing here waits for the device: it may be running a collective whose peer is
// dead.
#ifndef GRADSYNC_CLIENT_TRANSPORT_GPU_CUDA_API_H_
#define GRADSYNC_CLIENT_TRANSPORT_GPU_CUDA_API_H_

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/transport/gpu/kernel.h"
#include "client/transport/scaling.h"
#include "client/transport/transport.h"
#include "gradsync/dtype.h"

namespace gradsync::internal {

using CudaEvent = struct OpaqueCudaEvent*;
using CudaContext = struct OpaqueCudaContext*;

struct CopyLaunch {
  // Calls `visit` with the scaling that the kernel is to use.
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
  std::int64_t tiles;  // Positive.
  KernelArguments arguments;
  bool narrowed = false;  // As in Transfer.
};

// Methods do what the CUDA calls of similar name do. Thread-safe.
class CudaApi {
 public:
  static constexpr unsigned kStreamNonBlocking = 1;
  // What fits among a kernel's arguments.
  static constexpr int kMaxWordsPerWrite = 500;

  virtual ~CudaApi() = default;

  virtual absl::StatusOr<std::string> DeviceName(int device) = 0;
  virtual absl::Status SetDevice(int device) = 0;
  // The calling thread's; null if it has not chosen a device.
  virtual CudaContext CurrentContext() = 0;
  virtual void SetCurrentContext(CudaContext context) = 0;
  // Keeps the calling thread's calls from invalidating another thread's graph capture.
  virtual absl::Status RelaxCaptureMode() = 0;

  virtual absl::StatusOr<int> HighestStreamPriority() = 0;
  virtual absl::StatusOr<Stream> CreateStream(unsigned flags, int priority) = 0;
  virtual absl::Status DestroyStream(Stream stream) = 0;
  virtual absl::StatusOr<bool> IsCapturing(Stream stream) = 0;

  virtual absl::StatusOr<CudaEvent> CreateEvent() = 0;
  virtual absl::StatusOr<CudaEvent> CreateTimedEvent() = 0;
  // Both events are timed, and complete.
  virtual absl::StatusOr<float> MillisecondsBetween(CudaEvent start, CudaEvent end) = 0;
  virtual absl::Status DestroyEvent(CudaEvent event) = 0;
  virtual absl::Status RecordEvent(CudaEvent event, Stream stream) = 0;
  virtual absl::Status StreamWaitEvent(Stream stream, CudaEvent event) = 0;
  virtual absl::StatusOr<bool> IsComplete(CudaEvent event) = 0;

  virtual absl::StatusOr<void*> MallocAsync(std::int64_t bytes, Stream stream) = 0;
  virtual absl::Status FreeAsync(void* memory, Stream stream) = 0;
  // Host memory that every device can address. Freeing it would synchronise the device.
  virtual absl::StatusOr<void*> MallocPinned(std::int64_t bytes) = 0;

  // Loads our kernels now. Left to their first launch, that may synchronise the device.
  virtual absl::Status LoadKernels() = 0;
  // Runs CopyTile() on every tile.
  virtual absl::Status LaunchCopy(const CopyLaunch& launch, Stream stream) = 0;
  // Writes `words`, which travel as the kernel's arguments and so have been read on return.
  virtual absl::Status LaunchWrite(std::span<const std::int64_t> words, std::int64_t* to,
                                   Stream stream) = 0;
  // Copies the value that `from` has when the kernel runs.
  virtual absl::Status LaunchCopyFlag(const int* from, int* to, Stream stream) = 0;
};

// The real CUDA, which lives as long as the process. Fails with FAILED_PRECONDITION if the build
// has no CUDA, or the host no driver or no GPU.
absl::StatusOr<CudaApi*> LoadCuda();

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_GPU_CUDA_API_H_
