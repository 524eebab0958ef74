#include "client/control/activity_tracker.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

namespace gradsync::internal {
namespace {

// Returns how long the calling thread has waited for a CPU while it was ready to run, since its
// last call of this function. Returns zero if the kernel does not provide that.
std::uint64_t TakeStarvedMicroseconds() {
  struct Source {
    ~Source() { close(file); }
    int file = open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
    std::uint64_t seen_ns = 0;
  };
  thread_local Source source;
  std::array<char, 96> text = {};
  if (pread(source.file, text.data(), text.size() - 1, 0) <= 0) return 0;
  char* second_field = nullptr;
  std::strtoull(text.data(), &second_field, 10);
  const std::uint64_t total_ns = std::strtoull(second_field, nullptr, 10);
  const std::uint64_t before_ns = std::exchange(source.seen_ns, total_ns);
  return total_ns > before_ns ? (total_ns - before_ns) / 1000 : 0;
}

void Add(v1::Phase phase, std::uint64_t microseconds, v1::PhaseTimes& times) {
  if (phase == v1::PHASE_FORWARD) {
    times.set_forward_us(times.forward_us() + microseconds);
  } else if (phase == v1::PHASE_BACKWARD) {
    times.set_backward_us(times.backward_us() + microseconds);
  } else if (phase == v1::PHASE_OPTIMIZER) {
    times.set_optimizer_us(times.optimizer_us() + microseconds);
  } else if (phase == v1::PHASE_OTHER) {
    times.set_input_us(times.input_us() + microseconds);
  }
}

// Returns the phase that is charged for the gap between the phases `before` and `after`.
v1::Phase PhaseOfGap(v1::Phase before, v1::Phase after) {
  if (before == v1::PHASE_FORWARD && after == v1::PHASE_BACKWARD) return v1::PHASE_FORWARD;
  if (before == v1::PHASE_BACKWARD && after == v1::PHASE_OPTIMIZER) return v1::PHASE_OPTIMIZER;
  return v1::PHASE_OTHER;
}

}  // namespace

void PhaseTimer::Enter(v1::Phase next, Clock::duration elapsed) {
  if (phase_ == v1::PHASE_OTHER) {
    gap_us_ += Microseconds(elapsed);
  } else {
    Add(phase_, Microseconds(elapsed), times_);
  }
  phase_ = next;
  if (next == v1::PHASE_OTHER || next == v1::PHASE_SYNC) return;
  Add(PhaseOfGap(before_gap_, next), std::exchange(gap_us_, 0), times_);
  before_gap_ = next;
}

v1::PhaseTimes PhaseTimer::Take() {
  Add(v1::PHASE_OTHER, std::exchange(gap_us_, 0), times_);
  return std::exchange(times_, {});
}

void ActivityTracker::Track::Enter(v1::Phase phase, Clock::duration elapsed,
                                   std::optional<v1::Wait> next_wait) {
  if (timer.phase() == v1::PHASE_SYNC) waited += elapsed;
  timer.Enter(phase, elapsed);
  entered = Clock::now();
  wait = std::move(next_wait);
}

void ActivityTracker::UseTimeline(std::unique_ptr<DeviceTimeline> timeline) {
  const MutexLock lock(mutex_);
  if (timeline_ == nullptr) timeline_ = std::move(timeline);
}

bool ActivityTracker::has_timeline() const {
  const MutexLock lock(mutex_);
  return timeline_ != nullptr;
}

v1::Phase ActivityTracker::Change(v1::Phase phase, std::optional<v1::Wait> wait, Ends ends,
                                  Stream stream) {
  v1::Phase before = v1::PHASE_UNSPECIFIED;
  DeviceTimeline* timeline = nullptr;
  {
    const MutexLock lock(mutex_);
    ++activity_;
    before = host_.timer.phase();
    timeline = timeline_.get();
    host_.Enter(phase, Clock::now() - host_.entered, wait);
    if (timeline == nullptr) {
      TakeTimes(host_, ends);
      if (ends.backward && unreported_) unreported_->set_starved_us(TakeStarvedMicroseconds());
      return before;
    }
  }
  if (wait) wait->set_on_device(true);
  timeline->Record(stream, [this, phase, wait = std::move(wait), ends](Clock::duration elapsed) {
    const MutexLock reached(mutex_);
    device_.Enter(phase, elapsed, wait);
    TakeTimes(device_, ends);
  });
  return before;
}

void ActivityTracker::TakeTimes(Track& track, Ends ends) {
  if (ends.backward) unreported_ = latest_.times = track.timer.Take();
  if (ends.step) latest_.waiting_us = Microseconds(std::exchange(track.waited, {}));
}

v1::Phase ActivityTracker::Enter(v1::Phase phase, Stream stream) {
  return Change(phase, std::nullopt, {}, stream);
}

v1::Phase ActivityTracker::BeginWait(v1::Wait wait, Stream stream) {
  return Change(v1::PHASE_SYNC, std::move(wait), {}, stream);
}

void ActivityTracker::CountLaunch() {
  const MutexLock lock(mutex_);
  ++launched_;
}

void ActivityTracker::NoteBatch(std::chrono::microseconds waited,
                                std::chrono::microseconds needed) {
  const MutexLock lock(mutex_);
  ++activity_;
  loader_waited_ += waited;
  loader_needed_ += needed;
}

void ActivityTracker::NoteUnevenLoad() {
  const MutexLock lock(mutex_);
  has_uneven_load_ = true;
}

std::optional<v1::PhaseTimes> ActivityTracker::EndBackward(std::optional<v1::Wait> wait,
                                                           Stream stream) {
  const v1::Phase next = wait ? v1::PHASE_SYNC : v1::PHASE_OTHER;
  const Ends ends{.backward = true, .step = !wait};
  Change(next, std::move(wait), ends, stream);
  const MutexLock lock(mutex_);
  if (unreported_) {
    unreported_->set_loader_wait_us(loader_waited_.count());
    unreported_->set_loader_us(loader_needed_.count());
    unreported_->set_uneven_load(has_uneven_load_);
  }
  loader_waited_ = loader_needed_ = {};
  return std::exchange(unreported_, std::nullopt);
}

void ActivityTracker::EndStep(Stream stream) {
  Change(v1::PHASE_OTHER, std::nullopt, {.step = true}, stream);
  const MutexLock lock(mutex_);
  launched_ = 0;
}

void ActivityTracker::NoteVotedStep(std::optional<std::uint32_t> slowest_rank) {
  ++voted_steps_;
  const MutexLock lock(mutex_);
  latest_.slowest_rank = slowest_rank;
}

void ActivityTracker::NoteWatchedSteps(std::uint64_t steps) { watched_steps_ = steps; }

void ActivityTracker::NoteSlowest(std::uint32_t rank) {
  const MutexLock lock(mutex_);
  latest_.slowest_rank = rank;
}

StepStats ActivityTracker::LatestStep() const {
  const MutexLock lock(mutex_);
  StepStats latest = latest_;
  latest.steps = steps();
  return latest;
}

v1::Heartbeat ActivityTracker::Heartbeat(Clock::duration least_wait) const {
  const MutexLock lock(mutex_);
  v1::Heartbeat heartbeat;
  heartbeat.set_phase(host_.timer.phase());
  heartbeat.set_buckets_launched(launched_);
  heartbeat.set_activity(activity_);
  const Track& track = host_.wait ? host_ : device_;
  if (const Clock::duration waited = Clock::now() - track.entered;
      track.wait && waited >= least_wait) {
    *heartbeat.mutable_wait() = *track.wait;
    heartbeat.mutable_wait()->set_waited_ms(Microseconds(waited) / 1000);
  }
  return heartbeat;
}

}  // namespace gradsync::internal
