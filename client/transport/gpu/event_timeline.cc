// Implements DeviceTimeline with timed CUDA events.
#include "client/transport/device_timeline.h"

#include <algorithm>
#include <cstddef>
#include <deque>
#include <thread>
#include <utility>
#include <vector>

#include "client/transport/gpu/device.h"
#include "common/mutex.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

constexpr std::chrono::milliseconds kPollInterval{5};
constexpr std::size_t kMaxPoints = 1U << 14U;

// Polls the events on a thread of its own, because querying an event can block behind another
// thread's CUDA call.
class EventTimeline final : public DeviceTimeline {
 public:
  EventTimeline(CudaApi& cuda, int ordinal)
      : device_(cuda, ordinal), cuda_(cuda), thread_([this] { Fail(Watch()); }) {}

  ~EventTimeline() override {
    Fail(absl::CancelledError());
    thread_.join();
    const auto destroy = [&] {
      const MutexLock lock(mutex_);
      for (const Point& point : points_) spare_.push_back(point.event);
      if (previous_ != nullptr) spare_.push_back(previous_);
      for (CudaEvent event : spare_) GRADSYNC_RETURN_IF_ERROR(cuda_.DestroyEvent(event));
      return absl::OkStatus();
    };
    device_.Use(destroy).IgnoreError();
  }

  void Record(Stream stream, Reached reached) override {
    Fail(device_.Use([&] {
      GRADSYNC_ASSIGN_OR_RETURN(const bool capturing, cuda_.IsCapturing(stream));
      const MutexLock lock(mutex_);
      if (capturing || failed_ || points_.size() >= kMaxPoints) return absl::OkStatus();
      if (spare_.empty()) {
        GRADSYNC_ASSIGN_OR_RETURN(CudaEvent created, cuda_.CreateTimedEvent());
        spare_.push_back(created);
      }
      GRADSYNC_RETURN_IF_ERROR(cuda_.RecordEvent(spare_.back(), stream));
      points_.push_back({spare_.back(), std::move(reached)});
      spare_.pop_back();
      if (points_.size() == 1) changed_.NotifyOne();
      return absl::OkStatus();
    }));
  }

 private:
  struct Point {
    CudaEvent event;
    Reached reached;
  };

  void Fail(const absl::Status& status) {
    if (status.ok()) return;
    const MutexLock lock(mutex_);
    failed_ = true;
    changed_.NotifyOne();
  }

  absl::Status Watch() {
    GRADSYNC_RETURN_IF_ERROR(device_.AdoptThread());
    const MutexLock lock(mutex_);
    while (true) {
      while (!failed_ && points_.empty()) changed_.Wait(mutex_);
      if (failed_) return absl::OkStatus();
      // This reference stays valid while the lock is released: only this thread removes points, and
      // appending to a deque moves no element.
      const Point& point = points_.front();
      bool reached = false;
      {
        const MutexUnlock unlock(mutex_);
        GRADSYNC_ASSIGN_OR_RETURN(reached, Report(point));
      }
      if (!reached) {
        changed_.WaitFor(mutex_, kPollInterval, [&] {
          mutex_.AssumeHeld();
          return failed_;
        });
        continue;
      }
      if (previous_ != nullptr) spare_.push_back(previous_);
      previous_ = point.event;
      points_.pop_front();
    }
  }

  absl::StatusOr<bool> Report(const Point& point) {
    GRADSYNC_ASSIGN_OR_RETURN(const bool complete, cuda_.IsComplete(point.event));
    if (!complete) return false;
    float elapsed = 0;
    if (previous_ != nullptr) {
      GRADSYNC_ASSIGN_OR_RETURN(elapsed, cuda_.MillisecondsBetween(previous_, point.event));
    }
    // Points on different streams can be reached out of order, which gives a negative time.
    const std::chrono::duration<float, std::milli> since(std::max(elapsed, 0.0F));
    point.reached(std::chrono::duration_cast<std::chrono::nanoseconds>(since));
    return true;
  }

  const Device device_;
  CudaApi& cuda_;
  // The event of the last point that was reported. Only the polling thread uses this while it runs.
  CudaEvent previous_ = nullptr;

  Mutex mutex_;
  ConditionVariable changed_;
  std::deque<Point> points_ ABSL_GUARDED_BY(mutex_);
  std::vector<CudaEvent> spare_ ABSL_GUARDED_BY(mutex_);
  bool failed_ ABSL_GUARDED_BY(mutex_) = false;

  std::thread thread_;  // Declared last, because it starts running in the constructor.
};

}  // namespace

absl::StatusOr<std::unique_ptr<DeviceTimeline>> DeviceTimeline::Open(int ordinal, CudaApi* cuda) {
  if (cuda == nullptr) {
    GRADSYNC_ASSIGN_OR_RETURN(cuda, LoadCuda());
  }
  return std::make_unique<EventTimeline>(*cuda, ordinal);
}

}  // namespace gradsync::internal
