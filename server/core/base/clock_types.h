// The core's types for time. The core never reads a clock: every event brings the time with it.
#ifndef GRADSYNC_SERVER_CORE_BASE_CLOCK_TYPES_H_
#define GRADSYNC_SERVER_CORE_BASE_CLOCK_TYPES_H_

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace gradsync::server {

using Time = std::chrono::steady_clock::time_point;
using Duration = std::chrono::steady_clock::duration;

// Converts a duration from a message, in which zero means `fallback`.
inline Duration DurationOf(std::uint64_t milliseconds, Duration fallback) {
  // The cap is as good as for ever, yet cannot overflow when it is added to a Time.
  constexpr std::uint64_t kTenYears = 315'360'000'000;
  if (milliseconds == 0) return fallback;
  return std::chrono::milliseconds(std::min(milliseconds, kTenYears));
}

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_BASE_CLOCK_TYPES_H_
