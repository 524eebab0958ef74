#ifndef GRADSYNC_CLIENT_PROGRESS_H_
#define GRADSYNC_CLIENT_PROGRESS_H_

#include <array>
#include <chrono>
#include <cstdint>
#include <mutex>

#include "gradsync/v1/worker.pb.h"

namespace gradsync::internal {

using Clock = std::chrono::steady_clock;

inline std::uint64_t Microseconds(Clock::duration duration) {
  return std::chrono::duration_cast<std::chrono::microseconds>(duration).count();
}

// What this rank is doing, for heartbeats, and where its time went, for reports. Thread-safe.
class Progress {
 public:
  // Returns the phase that it ends.
  v1::Phase Enter(v1::Phase phase);

  void CountLaunch();

  // The time in each phase since the last call.
  v1::PhaseTimes TakeTimes();

  [[nodiscard]] v1::Heartbeat Heartbeat() const;

 private:
  mutable std::mutex mutex_;
  v1::Phase phase_ = v1::PHASE_OTHER;
  Clock::time_point entered_ = Clock::now();
  std::array<Clock::duration, v1::Phase_ARRAYSIZE> spent_ = {};
  std::uint32_t launched_ = 0;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_PROGRESS_H_
