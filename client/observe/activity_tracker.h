// What this rank is doing, for heartbeats, and where its time went, for reports.
#ifndef GRADSYNC_CLIENT_OBSERVE_ACTIVITY_TRACKER_H_
#define GRADSYNC_CLIENT_OBSERVE_ACTIVITY_TRACKER_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "client/transport/timeline.h"
#include "gradsync/v1/worker.pb.h"

namespace gradsync::internal {

using Clock = std::chrono::steady_clock;

inline std::uint64_t Microseconds(Clock::duration duration) {
  return std::chrono::duration_cast<std::chrono::microseconds>(duration).count();
}

// Divides one clock's time among the phases. The gap between two phases belongs to the one that it
// leads to or follows from: a loss is part of forward, and clipping part of the optimizer.
class PhaseTimer {
 public:
  // `elapsed` has passed in the current phase.
  void Enter(v1::Phase next, Clock::duration elapsed);

  // The times since the last call.
  v1::PhaseTimes Take();

  [[nodiscard]] v1::Phase phase() const { return phase_; }

 private:
  v1::Phase phase_ = v1::PHASE_OTHER;
  v1::Phase before_gap_ = v1::PHASE_OTHER;
  std::uint64_t gap_us_ = 0;
  v1::PhaseTimes times_;
};

// Thread-safe. A `stream` is the current one on the GPU whose timeline is in use, if one is.
class ActivityTracker {
 public:
  // From now on, takes times from a GPU, which runs behind the host. Only the first call counts.
  void UseTimeline(std::unique_ptr<DeviceTimeline> timeline);
  [[nodiscard]] bool has_timeline() const;

  // These return the phase that they end, and end any wait.
  v1::Phase Enter(v1::Phase phase, Stream stream = nullptr);
  v1::Phase BeginWait(v1::Wait wait, Stream stream);

  void CountLaunch();

  // The rank has taken a batch from a loader. `waited` and `needed` are as `loader_wait_us` and
  // `loader_us` in PhaseTimes, and zero for a loader without workers.
  void NoteBatch(std::chrono::microseconds waited, std::chrono::microseconds needed);

  // Backward has ended, and the wait for its gradients has begun. Returns the times for a report.
  std::optional<v1::PhaseTimes> EndBackward(v1::Wait wait, Stream stream);
  void EndStep(Stream stream);

  // Leaves out a wait that is younger than `least_wait`.
  [[nodiscard]] v1::Heartbeat Heartbeat(Clock::duration least_wait) const;

 private:
  // The host's view, or the GPU's.
  struct Track {
    void Enter(v1::Phase phase, Clock::duration elapsed, std::optional<v1::Wait> next_wait);

    PhaseTimer ledger;
    Clock::time_point entered = Clock::now();
    std::optional<v1::Wait> wait;
  };

  v1::Phase Change(v1::Phase phase, std::optional<v1::Wait> wait, bool report, Stream stream);

  mutable std::mutex mutex_;
  Track host_;
  Track device_;
  std::optional<v1::PhaseTimes> unreported_;
  std::uint32_t launched_ = 0;
  std::uint64_t activity_ = 0;
  std::chrono::microseconds loader_waited_{};  // Both since the last report.
  std::chrono::microseconds loader_needed_{};
  std::unique_ptr<DeviceTimeline> timeline_;  // Last, because its thread uses the others.
};

// Counts its lifetime as waiting for other ranks.
class ScopedWait {
 public:
  ScopedWait(ActivityTracker& progress, v1::Wait wait, Stream stream)
      : progress_(progress),
        stream_(stream),
        before_(progress.BeginWait(std::move(wait), stream)) {}
  ~ScopedWait() { progress_.Enter(before_, stream_); }

  ScopedWait(const ScopedWait&) = delete;
  ScopedWait& operator=(const ScopedWait&) = delete;

 private:
  ActivityTracker& progress_;
  Stream stream_;
  const v1::Phase before_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_OBSERVE_ACTIVITY_TRACKER_H_
