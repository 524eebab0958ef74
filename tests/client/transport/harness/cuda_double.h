// A test double of CUDA. It shows that the transports use CUDA by its rules as we know them, not
// that they work on a GPU.
#ifndef GRADSYNC_TESTS_CLIENT_TRANSPORT_HARNESS_CUDA_DOUBLE_H_
#define GRADSYNC_TESTS_CLIENT_TRANSPORT_HARNESS_CUDA_DOUBLE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <string_view>
#include <vector>

#include "client/transport/gpu/cuda_api.h"
#include "common/mutex.h"

namespace gradsync::internal {

// Unless `kept`, prints `rule` and ends the process, which fails the test.
void Require(bool kept, std::string_view rule);

// Runs one tile of `launch` with the kernels' own per-thread code.
void RunTileOnHost(const CopyLaunch& launch, std::int64_t tile);

// Each stream runs its work asynchronously, on a thread of its own. Vector clocks track the order
// that streams and events guarantee. So two uses of an allocation that nothing orders fail the
// test, however the threads happen to be scheduled.
class CudaDouble final : public CudaApi {
 public:
  static constexpr int kDevices = 2;
  static constexpr int kHighestPriority = -5;

  struct Counts {
    int streams = 0;  // Not counting those from NewApplicationStream().
    int device_allocations = 0;
    int pinned_allocations = 0;
    int copy_launches = 0;
    int write_launches = 0;
  };

  // Returns the process's only instance. It starts threads, so use it only inside RunMembers().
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

  // These four stand for what a training script would do through PyTorch.
  Stream NewApplicationStream(int device);
  void Enqueue(Stream stream, std::function<void()> kernel);
  void Synchronize(Stream stream);
  void BeginCapture(Stream stream);

  // Called by work that runs on a stream, when it uses memory that the double allocated. Checks
  // that the use is within bounds and ordered after the previous use.
  void Touch(const void* memory, std::int64_t bytes);

  // For the NCCL double. Queueing other work on `stream` between these two calls fails the test.
  void BeginNcclLaunch(Stream stream);
  void EndNcclLaunch(Stream stream);
  void RequireCurrentDevice();

  Counts counts();

  // The time that timed events record. Only a test's own kernels advance it.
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
    // The work that precedes this queue's next work. The queue's own entry counts its own work.
    VectorClock clock;
    std::int64_t completed = 0;
    std::deque<Work> work;
  };
  struct Event {
    int device = 0;
    bool destroyed = false;
    bool timed = false;
    int reached_ms = 0;
    VectorClock recorded;  // Empty if the event was never recorded.
  };
  struct Allocation {
    std::vector<std::byte> memory;
    bool freed = false;
    const Queue* last_queue = nullptr;
    std::int64_t last_work = 0;
  };

  CudaDouble() = default;

  Queue& NewQueue(int device) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Queue& QueueOf(Stream stream) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Queue& UsableQueue(Stream stream) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Event& EventOf(CudaEvent event) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Allocation* Find(const void* memory) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Push(Queue& queue, std::function<void()> run) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  static bool HasPassed(const VectorClock& clock);

  void Serve(Queue& queue);
  absl::StatusOr<void*> Allocate(std::int64_t bytes);
  absl::Status LaunchKernel(Stream stream, std::function<void()> kernel);
  void RunCopy(const CopyLaunch& launch);

  static thread_local const Queue* running_queue_;
  static thread_local const VectorClock* running_after_;

  Mutex mutex_;
  ConditionVariable changed_;
  std::deque<Queue> queues_ ABSL_GUARDED_BY(mutex_);
  std::deque<Event> events_ ABSL_GUARDED_BY(mutex_);
  std::map<int, Queue*> default_queues_ ABSL_GUARDED_BY(mutex_);
  std::map<const std::byte*, Allocation> allocations_
      ABSL_GUARDED_BY(mutex_);                // Kept when freed, to catch later use.
  VectorClock host_ ABSL_GUARDED_BY(mutex_);  // The work that the host has seen complete.
  std::atomic<bool> kernels_loaded_ = false;
  Counts counts_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_TESTS_CLIENT_TRANSPORT_HARNESS_CUDA_DOUBLE_H_
