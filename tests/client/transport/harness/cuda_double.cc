#include "tests/client/transport/harness/cuda_double.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <thread>
#include <utility>

#include "client/transport/support/scaling.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

std::array<char, CudaDouble::kDevices> contexts;
thread_local char* current_context = nullptr;

int CurrentDevice() {
  Require(current_context != nullptr, "a call without cudaSetDevice on this thread");
  return static_cast<int>(current_context - contexts.data());
}

template <typename Clock>
void Merge(const Clock& from, Clock& to) {
  for (const auto& [queue, work] : from) to[queue] = std::max(to[queue], work);
}

}  // namespace

void Require(bool kept, std::string_view rule) {
  if (kept) return;
  std::cerr << "breach: " << rule << '\n';
  _exit(3);
}

void RunTileOnHost(const CopyLaunch& launch, std::int64_t tile) {
  launch.Visit([&](auto scaling) {
    for (int thread = 0; thread < kThreadsPerTile; ++thread) {
      if (launch.direction == CopyDirection::kPack) {
        CopyTile<CopyDirection::kPack>(launch.arguments, scaling, tile, thread);
      } else {
        CopyTile<CopyDirection::kUnpack>(launch.arguments, scaling, tile, thread);
      }
    }
  });
}

thread_local const CudaDouble::Queue* CudaDouble::running_queue_ = nullptr;
thread_local const CudaDouble::VectorClock* CudaDouble::running_after_ = nullptr;

CudaDouble& CudaDouble::Get() {
  static auto* const cuda = new CudaDouble;
  return *cuda;
}

absl::StatusOr<std::string> CudaDouble::DeviceName(int device) {
  if (device < 0 || device >= kDevices) return absl::InternalError("invalid device ordinal");
  return "test double";
}

absl::Status CudaDouble::SetDevice(int device) {
  GRADSYNC_RETURN_IF_ERROR(DeviceName(device).status());
  current_context = &contexts[device];
  return absl::OkStatus();
}

CudaContext CudaDouble::CurrentContext() { return reinterpret_cast<CudaContext>(current_context); }

void CudaDouble::SetCurrentContext(CudaContext context) {
  current_context = reinterpret_cast<char*>(context);
}

absl::StatusOr<Stream> CudaDouble::CreateStream(unsigned flags, int priority) {
  Require(flags == kStreamNonBlocking, "a blocking stream");
  Require(priority == kHighestPriority, "a stream of low priority");
  const MutexLock lock(mutex_);
  ++counts_.streams;
  return static_cast<Stream>(&NewQueue(CurrentDevice()));
}

absl::Status CudaDouble::DestroyStream(Stream stream) {
  const MutexLock lock(mutex_);
  UsableQueue(stream).destroyed = true;
  --counts_.streams;
  changed_.NotifyAll();
  return absl::OkStatus();
}

absl::StatusOr<bool> CudaDouble::IsCapturing(Stream stream) {
  const MutexLock lock(mutex_);
  return QueueOf(stream).capturing;
}

absl::StatusOr<CudaEvent> CudaDouble::CreateEvent() {
  const MutexLock lock(mutex_);
  return reinterpret_cast<CudaEvent>(&events_.emplace_back(Event{.device = CurrentDevice()}));
}

absl::StatusOr<CudaEvent> CudaDouble::CreateTimedEvent() {
  GRADSYNC_ASSIGN_OR_RETURN(CudaEvent event, CreateEvent());
  const MutexLock lock(mutex_);
  EventOf(event).timed = true;
  return event;
}

absl::StatusOr<float> CudaDouble::MillisecondsBetween(CudaEvent start, CudaEvent end) {
  const MutexLock lock(mutex_);
  for (CudaEvent event : {start, end}) {
    const Event& state = EventOf(event);
    Require(state.timed && !state.recorded.empty() && HasPassed(state.recorded),
            "the time of an event that is not timed, or not complete");
  }
  return static_cast<float>(EventOf(end).reached_ms - EventOf(start).reached_ms);
}

absl::Status CudaDouble::DestroyEvent(CudaEvent event) {
  const MutexLock lock(mutex_);
  EventOf(event).destroyed = true;
  return absl::OkStatus();
}

absl::Status CudaDouble::RecordEvent(CudaEvent event, Stream stream) {
  const MutexLock lock(mutex_);
  Queue& queue = UsableQueue(stream);
  Require(EventOf(event).device == queue.device, "an event recorded on another device");
  Push(queue, [this, &state = EventOf(event)] {
    const MutexLock reached(mutex_);
    state.reached_ms = clock_ms;
  });
  EventOf(event).recorded = queue.clock;
  return absl::OkStatus();
}

absl::Status CudaDouble::StreamWaitEvent(Stream stream, CudaEvent event) {
  const MutexLock lock(mutex_);
  Queue& queue = UsableQueue(stream);
  const VectorClock& recorded = EventOf(event).recorded;
  Require(!recorded.empty(), "a wait for an event that was never recorded");
  Merge(recorded, queue.clock);
  Push(queue, [this, recorded] {
    const MutexLock waiting(mutex_);
    while (!HasPassed(recorded)) changed_.Wait(mutex_);
  });
  return absl::OkStatus();
}

absl::StatusOr<bool> CudaDouble::IsComplete(CudaEvent event) {
  const MutexLock lock(mutex_);
  const VectorClock& recorded = EventOf(event).recorded;
  Require(!recorded.empty(), "a query of an event that was never recorded");
  if (!HasPassed(recorded)) return false;
  Merge(recorded, host_);
  return true;
}

absl::StatusOr<void*> CudaDouble::MallocAsync(std::int64_t bytes, Stream stream) {
  GRADSYNC_ASSIGN_OR_RETURN(void* memory, Allocate(bytes));
  const MutexLock lock(mutex_);
  ++counts_.device_allocations;
  Push(UsableQueue(stream), [this, memory] { Touch(memory, 1); });
  return memory;
}

absl::Status CudaDouble::FreeAsync(void* memory, Stream stream) {
  const MutexLock lock(mutex_);
  --counts_.device_allocations;
  Push(UsableQueue(stream), [this, memory] {
    Touch(memory, 1);
    const MutexLock freeing(mutex_);
    Find(memory)->freed = true;
  });
  return absl::OkStatus();
}

absl::StatusOr<void*> CudaDouble::MallocPinned(std::int64_t bytes) {
  GRADSYNC_ASSIGN_OR_RETURN(void* memory, Allocate(bytes));
  const MutexLock lock(mutex_);
  ++counts_.pinned_allocations;
  return memory;
}

absl::Status CudaDouble::LoadKernels() {
  RequireCurrentDevice();
  kernels_loaded_ = true;
  return absl::OkStatus();
}

absl::Status CudaDouble::LaunchCopy(const CopyLaunch& launch, Stream stream) {
  Require(launch.tiles > 0, "an empty grid");
  GRADSYNC_RETURN_IF_ERROR(LaunchKernel(stream, [this, launch] { RunCopy(launch); }));
  const MutexLock lock(mutex_);
  ++counts_.copy_launches;
  return absl::OkStatus();
}

absl::Status CudaDouble::LaunchWrite(std::span<const std::int64_t> words, std::int64_t* to,
                                     Stream stream) {
  Require(!words.empty() && words.size() <= kMaxWordsPerWrite, "arguments that do not fit");
  const auto write = [this, to, copy = std::vector(words.begin(), words.end())] {
    Touch(to, std::ssize(std::as_bytes(std::span(copy))));
    std::copy(copy.begin(), copy.end(), to);
  };
  GRADSYNC_RETURN_IF_ERROR(LaunchKernel(stream, write));
  const MutexLock lock(mutex_);
  ++counts_.write_launches;
  return absl::OkStatus();
}

Stream CudaDouble::NewApplicationStream(int device) {
  const MutexLock lock(mutex_);
  return &NewQueue(device);
}

void CudaDouble::Enqueue(Stream stream, std::function<void()> kernel) {
  const MutexLock lock(mutex_);
  Push(QueueOf(stream), std::move(kernel));
}

void CudaDouble::Synchronize(Stream stream) {
  const MutexLock lock(mutex_);
  const VectorClock clock = QueueOf(stream).clock;
  while (!HasPassed(clock)) changed_.Wait(mutex_);
  Merge(clock, host_);
}

void CudaDouble::BeginCapture(Stream stream) {
  const MutexLock lock(mutex_);
  QueueOf(stream).capturing = true;
}

void CudaDouble::Touch(const void* memory, std::int64_t bytes) {
  const MutexLock lock(mutex_);
  Allocation* const allocation = Find(memory);
  Require(allocation != nullptr, "a use of memory that the device cannot address");
  Require(!allocation->freed, "memory freed while in use");
  const std::int64_t offset = static_cast<const std::byte*>(memory) - allocation->memory.data();
  Require(offset + bytes <= std::ssize(allocation->memory), "a use beyond an allocation's end");
  if (allocation->last_queue != nullptr) {
    const auto known = running_after_->find(allocation->last_queue);
    Require(known != running_after_->end() && known->second >= allocation->last_work,
            "memory used or freed while in use on another stream");
  }
  allocation->last_queue = running_queue_;
  allocation->last_work = running_after_->at(running_queue_);
}

void CudaDouble::BeginNcclLaunch(Stream stream) {
  const MutexLock lock(mutex_);
  UsableQueue(stream).nccl_launching = true;
}

void CudaDouble::EndNcclLaunch(Stream stream) {
  const MutexLock lock(mutex_);
  QueueOf(stream).nccl_launching = false;
}

void CudaDouble::RequireCurrentDevice() { CurrentDevice(); }

CudaDouble::Counts CudaDouble::counts() {
  const MutexLock lock(mutex_);
  return counts_;
}

CudaDouble::Queue& CudaDouble::NewQueue(int device) {
  Queue& queue = queues_.emplace_back();
  queue.device = device;
  std::thread([this, &queue] { Serve(queue); }).detach();
  return queue;
}

CudaDouble::Queue& CudaDouble::QueueOf(Stream stream) {
  if (stream == nullptr) {
    Queue*& queue = default_queues_[CurrentDevice()];
    if (queue == nullptr) queue = &NewQueue(CurrentDevice());
    return *queue;
  }
  Queue& queue = *static_cast<Queue*>(stream);
  Require(!queue.destroyed, "a use of a destroyed stream");
  return queue;
}

CudaDouble::Queue& CudaDouble::UsableQueue(Stream stream) {
  Queue& queue = QueueOf(stream);
  Require(queue.device == CurrentDevice(), "a stream of another device than the current one");
  Require(!queue.capturing, "work queued during graph capture");
  Require(!queue.nccl_launching, "an event or kernel queued before NCCL has launched");
  return queue;
}

CudaDouble::Event& CudaDouble::EventOf(CudaEvent event) {
  RequireCurrentDevice();
  Event& state = *reinterpret_cast<Event*>(event);
  Require(!state.destroyed, "a use of a destroyed event");
  return state;
}

CudaDouble::Allocation* CudaDouble::Find(const void* memory) {
  const auto* const address = static_cast<const std::byte*>(memory);
  auto it = allocations_.upper_bound(address);
  if (it == allocations_.begin()) return nullptr;
  --it;
  return address < it->first + it->second.memory.size() ? &it->second : nullptr;
}

void CudaDouble::Push(Queue& queue, std::function<void()> run) {
  Merge(host_, queue.clock);
  ++queue.clock[&queue];
  queue.work.push_back({std::move(run), queue.clock});
  changed_.NotifyAll();
}

bool CudaDouble::HasPassed(const VectorClock& clock) {
  return std::all_of(clock.begin(), clock.end(),
                     [](const auto& entry) { return entry.first->completed >= entry.second; });
}

void CudaDouble::Serve(Queue& queue) {
  running_queue_ = &queue;
  const MutexLock lock(mutex_);
  while (true) {
    while (!queue.destroyed && queue.work.empty()) changed_.Wait(mutex_);
    if (queue.work.empty()) return;
    const Work& work = queue.work.front();
    running_after_ = &work.after;
    {
      const MutexUnlock unlock(mutex_);
      work.run();
    }
    queue.work.pop_front();
    ++queue.completed;
    changed_.NotifyAll();
  }
}

absl::StatusOr<void*> CudaDouble::Allocate(std::int64_t bytes) {
  RequireCurrentDevice();
  if (bytes > allocation_limit) return absl::ResourceExhaustedError("out of memory");
  std::vector<std::byte> memory(bytes, std::byte{0xa5});
  std::byte* const address = memory.data();
  const MutexLock lock(mutex_);
  allocations_[address].memory = std::move(memory);
  return static_cast<void*>(address);
}

absl::Status CudaDouble::LaunchKernel(Stream stream, std::function<void()> kernel) {
  Require(kernels_loaded_, "a kernel loaded at its launch, which may synchronise the device");
  const MutexLock lock(mutex_);
  Push(UsableQueue(stream), std::move(kernel));
  return absl::OkStatus();
}

// A test's tensors may lie in ordinary memory instead of the double's. Only ASan checks those.
void CudaDouble::RunCopy(const CopyLaunch& launch) {
  const KernelArguments& arguments = launch.arguments;
  const std::span segments(arguments.segments, arguments.segment_count);
  Touch(segments.data(), std::ssize(std::as_bytes(segments)));
  Touch(arguments.flat,
        (segments.back().offset + segments.back().count) * SizeOf(ScalarTypeOf(launch.dtype)));
  for (const KernelSegment& segment : segments) {
    const MutexLock lock(mutex_);
    if (Find(segment.data) == nullptr) continue;
    const MutexUnlock unlock(mutex_);
    Touch(segment.data, 1);
  }
  for (std::int64_t tile = 0; tile < launch.tiles; ++tile) RunTileOnHost(launch, tile);
}

}  // namespace gradsync::internal
