// A test double of CUDA. It shows that the transports use CUDA by its rules as we know them, not
// that they work on a GPU.
#ifndef GRADSYNC_TESTS_CLIENT_TRANSPORT_CUDA_DOUBLE_H_
#define GRADSYNC_TESTS_CLIENT_TRANSPORT_CUDA_DOUBLE_H_

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string_view>
#include <vector>

#include "client/transport/gpu/cuda_api.h"

namespace gradsync::internal {

// Ends the process, and so fails the test, unless `rule` was kept.
void Require(bool kept, std::string_view rule);

// Runs one tile of `launch` with the kernels' own per-thread code.
void RunTileOnHost(const CopyLaunch& launch, std::int64_t tile);

// Each stream runs its work later, on a thread of its own. Vector clocks follow the order that
// streams and events guarantee, so two unordered uses of an allocation are a breach however the
// threads happen to run.
class CudaDouble final : public CudaApi {
 public:
  static constexpr int kDevices = 2;
  static constexpr int kHighestPriority = -5;

  struct Counts {
    int streams = 0;  // Not the application's.
    int device_allocations = 0;
    int pinned_allocations = 0;
    int copy_launches = 0;
    int write_launches = 0;
  };

  // The process's. It starts threads, so use it only in a forked child.
  static CudaDouble& Get();

  absl::StatusOr<std::string> DeviceName(int device) override;
  absl::Status SetDevice(int device) override;
  CudaContext CurrentContext() override;
  void SetCurrentContext(CudaContext context) override;
  absl::Status RelaxCaptureMode() override { return absl::OkStatus(); }
  absl::StatusOr<int> HighestStreamPriority() override { return kHighestPriority; }
  absl::StatusOr<Stream> CreateStream(unsigned flags, int priority) override;
  absl::Status DestroyStream(Stream stream) override;
  absl::StatusOr<bool> IsCapturing(Stream stream) override;
  absl::StatusOr<CudaEvent> CreateEvent() override;
  absl::StatusOr<CudaEvent> CreateTimedEvent() override;
  absl::StatusOr<float> MillisecondsBetween(CudaEvent start, CudaEvent end) override;
  absl::Status DestroyEvent(CudaEvent event) override;
  absl::Status RecordEvent(CudaEvent event, Stream stream) override;
  absl::Status StreamWaitEvent(Stream stream, CudaEvent event) override;
  absl::StatusOr<bool> IsComplete(CudaEvent event) override;
  absl::StatusOr<void*> MallocAsync(std::int64_t bytes, Stream stream) override;
  absl::Status FreeAsync(void* memory, Stream stream) override;
  absl::StatusOr<void*> MallocPinned(std::int64_t bytes) override;
  absl::Status LoadKernels() override;
  absl::Status LaunchCopy(const CopyLaunch& launch, Stream stream) override;
  absl::Status LaunchWrite(std::span<const std::int64_t> words, std::int64_t* to,
                           Stream stream) override;
  absl::Status LaunchCopyFlag(const int* from, int* to, Stream stream) override;

  // What the application would do through PyTorch.
  Stream NewApplicationStream(int device);
  void Enqueue(Stream stream, std::function<void()> kernel);
  void Synchronize(Stream stream);
  void BeginCapture(Stream stream);

  // For work that runs on a stream: checks and notes its use of the double's memory.
  void Touch(const void* memory, std::int64_t bytes);

  // For the NCCL double. Between these, queueing other work on `stream` is a breach.
  void BeginNcclLaunch(Stream stream);
  void EndNcclLaunch(Stream stream);
  void RequireCurrentDevice();

  Counts counts();

  // What timed events read. Only a test's kernels move it.
  std::atomic<int> clock_ms = 0;

  // Larger allocations fail.
  std::atomic<std::int64_t> allocation_limit = std::int64_t{1} << 30;

 private:
  struct Queue;
  using VectorClock = std::map<const Queue*, std::int64_t>;
  struct Work {
    std::function<void()> run;
    VectorClock after;
  };
  struct Queue {
    int device = 0;
    bool destroyed = false;
    bool capturing = false;
    bool nccl_launching = false;
    VectorClock clock;  // What precedes the next work; its own entry counts its work.
    std::int64_t completed = 0;
    std::deque<Work> work;
  };
  struct Event {
    int device = 0;
    bool destroyed = false;
    bool timed = false;
    int reached_ms = 0;
    VectorClock recorded;  // Empty: never.
  };
  struct Allocation {
    std::vector<std::byte> memory;
    bool freed = false;
    const Queue* last_queue = nullptr;
    std::int64_t last_work = 0;
  };

  CudaDouble() = default;

  // These need `mutex_`.
  Queue& NewQueue(int device);
  Queue& QueueOf(Stream stream);
  Queue& UsableQueue(Stream stream);
  Event& EventOf(CudaEvent event);
  Allocation* Find(const void* memory);
  void Push(Queue& queue, std::function<void()> run);
  static bool HasPassed(const VectorClock& clock);

  void Serve(Queue& queue);
  absl::StatusOr<void*> Allocate(std::int64_t bytes);
  absl::Status LaunchKernel(Stream stream, std::function<void()> kernel);
  void RunCopy(const CopyLaunch& launch);

  static thread_local const Queue* running_queue_;
  static thread_local const VectorClock* running_after_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Queue> queues_;
  std::deque<Event> events_;
  std::map<int, Queue*> default_queues_;
  std::map<const std::byte*, Allocation> allocations_;  // Kept when freed, to catch later use.
  VectorClock host_;                                    // What the host has seen complete.
  std::atomic<bool> kernels_loaded_ = false;
  Counts counts_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_TESTS_CLIENT_TRANSPORT_CUDA_DOUBLE_H_
