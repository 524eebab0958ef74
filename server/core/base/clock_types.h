// The core's notion of time. It never reads a clock; every event brings the time with it.
#ifndef GRADSYNC_SERVER_CORE_BASE_CLOCK_TYPES_H_
#define GRADSYNC_SERVER_CORE_BASE_CLOCK_TYPES_H_

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace gradsync::server {

using Time = std::chrono::steady_clock::time_point;
using Duration = std::chrono::steady_clock::duration;

// A message's duration, in which zero stands for `fallback`.
inline Duration DurationOf(std::uint64_t milliseconds, Duration fallback) {
  constexpr std::uint64_t kTenYears = 315'360'000'000;  // For ever, yet safe to add to a time.
  if (milliseconds == 0) return fallback;
  return std::chrono::milliseconds(std::min(milliseconds, kTenYears));
}

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_BASE_CLOCK_TYPES_H_
