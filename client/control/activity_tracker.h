// Tracks what this rank is doing now, for its heartbeats, and how its time divides among the phases
// of a step, for its reports.
#ifndef GRADSYNC_CLIENT_CONTROL_ACTIVITY_TRACKER_H_
#define GRADSYNC_CLIENT_CONTROL_ACTIVITY_TRACKER_H_

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "client/transport/device_timeline.h"
#include "common/mutex.h"
#include "gradsync/v1/worker.pb.h"

namespace gradsync::internal {

using Clock = std::chrono::steady_clock;

inline std::uint64_t Microseconds(Clock::duration duration) {
  return std::chrono::duration_cast<std::chrono::microseconds>(duration).count();
}

// Adds up the time spent in each phase, on one clock. Time in PHASE_SYNC is not counted.
//
// Time in PHASE_OTHER is a gap between two phases, and is charged by where it lies. Between forward
// and backward it counts as forward, because the loss is computed there. Between backward and the
// optimizer it counts as optimizer, because gradients are clipped there. Any other gap counts as
// input.
class PhaseTimer {
 public:
  // Charges `elapsed` to the current phase, and switches to `next`.
  void Enter(v1::Phase next, Clock::duration elapsed);

  // Returns the times since the previous call, and starts again from zero.
  v1::PhaseTimes Take();

  [[nodiscard]] v1::Phase phase() const { return phase_; }

 private:
  v1::Phase phase_ = v1::PHASE_OTHER;
  v1::Phase before_gap_ = v1::PHASE_OTHER;  // The last phase but for OTHER and SYNC.
  std::uint64_t gap_us_ = 0;                // Time in PHASE_OTHER that has not been charged yet.
  v1::PhaseTimes times_;
};

// This rank's latest step, for the script to log.
struct StepStats {
  std::uint64_t steps = 0;
  v1::PhaseTimes times;
  std::uint64_t waiting_us = 0;  // In PHASE_SYNC, which `times` leaves out.
  std::optional<std::uint32_t> slowest_rank;
};

// Thread-safe. The training thread reports each change of phase, and the coordinator client's
// thread reads heartbeats.
//
// A `stream` argument is the caller's current CUDA stream. It is ignored unless UseTimeline() has
// been called.
class ActivityTracker {
 public:
  // Measures phases on a GPU from now on, because the host runs ahead of the GPU and its clock
  // would mislead. Only the first call has an effect.
  void UseTimeline(std::unique_ptr<DeviceTimeline> timeline);
  [[nodiscard]] bool has_timeline() const;

  // Both end the current phase and any wait, and return the phase that they ended. BeginWait()
  // enters PHASE_SYNC, and has heartbeats carry `wait`.
  v1::Phase Enter(v1::Phase phase, Stream stream = nullptr);
  v1::Phase BeginWait(v1::Wait wait, Stream stream);

  // Counts a bucket that was launched in the current step.
  void CountLaunch();

  // Notes that the rank has taken a batch from a DataLoader. `waited` and `needed` add to
  // `loader_wait_us` and `loader_us` in PhaseTimes, and are zero for a loader without workers.
  void NoteBatch(std::chrono::microseconds waited, std::chrono::microseconds needed);

  // Notes an exchange of unequal amounts of data; see `uneven_load` in PhaseTimes.
  void NoteUnevenLoad();

  // Notes that backward has ended, and begins `wait` for its gradients, if there is one. Returns
  // the times for the step's report. With a GPU, those are of the last step that the GPU has
  // finished, and are absent if it has finished none since the last report.
  std::optional<v1::PhaseTimes> EndBackward(std::optional<v1::Wait> wait, Stream stream);
  // Notes that the step's gradients have been written, which ends the wait.
  void EndStep(Stream stream);

  // Counts a step that the vote has decided.
  void NoteVotedStep(std::optional<std::uint32_t> slowest_rank);
  // For a model that gradsync only watches, the watcher counts the steps, and the coordinator says
  // which rank was slowest.
  void NoteWatchedSteps(std::uint64_t steps);
  void NoteSlowest(std::uint32_t rank);
  // Takes no lock, so it may be called under any.
  [[nodiscard]] std::uint64_t steps() const {
    return std::max(voted_steps_.load(), watched_steps_.load());
  }
  [[nodiscard]] StepStats LatestStep() const;

  // Returns the rank's present state. A wait is included only once it has lasted for `least_wait`.
  [[nodiscard]] v1::Heartbeat Heartbeat(Clock::duration least_wait) const;

 private:
  // The current phase and wait, as the host or as the GPU has reached them.
  struct Track {
    void Enter(v1::Phase phase, Clock::duration elapsed, std::optional<v1::Wait> next_wait);

    PhaseTimer timer;
    Clock::time_point entered = Clock::now();
    std::optional<v1::Wait> wait;
    Clock::duration waited{};  // In PHASE_SYNC, since the last step ended.
  };

  // What ends with a change of phase.
  struct Ends {
    bool backward = false;  // The times up to here become those of the next report.
    bool step = false;
  };

  // Enters `phase` now on the host, and on the GPU once that gets there.
  v1::Phase Change(v1::Phase phase, std::optional<v1::Wait> wait, Ends ends, Stream stream);
  void TakeTimes(Track& track, Ends ends) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable Mutex mutex_;
  Track host_ ABSL_GUARDED_BY(mutex_);
  Track device_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::PhaseTimes> unreported_ ABSL_GUARDED_BY(mutex_);
  StepStats latest_ ABSL_GUARDED_BY(mutex_);
  std::atomic<std::uint64_t> voted_steps_ = 0;
  std::atomic<std::uint64_t> watched_steps_ = 0;
  std::uint32_t launched_ ABSL_GUARDED_BY(mutex_) = 0;
  std::uint64_t activity_ ABSL_GUARDED_BY(mutex_) = 0;
  // The sums of NoteBatch()'s arguments since the last report.
  std::chrono::microseconds loader_waited_ ABSL_GUARDED_BY(mutex_){};
  std::chrono::microseconds loader_needed_ ABSL_GUARDED_BY(mutex_){};
  // Stays set, because routing that happens to be even in one step is still driven by the data.
  bool has_uneven_load_ ABSL_GUARDED_BY(mutex_) = false;
  // Declared last so that it is destroyed first, because its thread uses the other fields.
  std::unique_ptr<DeviceTimeline> timeline_ ABSL_GUARDED_BY(mutex_);
};

// Marks the rank as waiting for other ranks while this object lives, and then restores the previous
// phase.
class ScopedWait {
 public:
  ScopedWait(ActivityTracker& tracker, v1::Wait wait, Stream stream)
      : tracker_(tracker), stream_(stream), before_(tracker.BeginWait(std::move(wait), stream)) {}
  ~ScopedWait() { tracker_.Enter(before_, stream_); }

  ScopedWait(const ScopedWait&) = delete;
  ScopedWait& operator=(const ScopedWait&) = delete;

 private:
  ActivityTracker& tracker_;
  Stream stream_;
  const v1::Phase before_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_CONTROL_ACTIVITY_TRACKER_H_
