// The core's notion of time. It never reads a clock; every event brings the time with it.
#ifndef GRADSYNC_SERVER_CORE_CLOCK_TYPES_H_
#define GRADSYNC_SERVER_CORE_CLOCK_TYPES_H_

#include <chrono>

namespace gradsync::server {

using Time = std::chrono::steady_clock::time_point;
using Duration = std::chrono::steady_clock::duration;

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_CLOCK_TYPES_H_
