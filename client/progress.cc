#include "client/progress.h"

#include <utility>

namespace gradsync::internal {

v1::Phase Progress::Enter(v1::Phase phase) {
  const std::scoped_lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  spent_[phase_] += now - std::exchange(entered_, now);
  if (phase_ == v1::PHASE_SYNC && phase != v1::PHASE_SYNC) launched_ = 0;
  return std::exchange(phase_, phase);
}

void Progress::CountLaunch() {
  const std::scoped_lock lock(mutex_);
  ++launched_;
}

v1::PhaseTimes Progress::TakeTimes() {
  const std::scoped_lock lock(mutex_);
  v1::PhaseTimes times;
  times.set_other_us(Microseconds(spent_[v1::PHASE_OTHER]));
  times.set_forward_us(Microseconds(spent_[v1::PHASE_FORWARD]));
  times.set_backward_us(Microseconds(spent_[v1::PHASE_BACKWARD]));
  spent_ = {};
  return times;
}

v1::Heartbeat Progress::Heartbeat() const {
  const std::scoped_lock lock(mutex_);
  v1::Heartbeat heartbeat;
  heartbeat.set_phase(phase_);
  heartbeat.set_buckets_launched(launched_);
  return heartbeat;
}

}  // namespace gradsync::internal
