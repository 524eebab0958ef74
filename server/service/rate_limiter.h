// How much one stream may send, so that a flood slows only its own job.
#ifndef GRADSYNC_SERVER_SERVICE_RATE_LIMITER_H_
#define GRADSYNC_SERVER_SERVICE_RATE_LIMITER_H_

#include <algorithm>
#include <chrono>
#include <cstddef>

#include "gradsync/v1/worker.pb.h"
#include "server/core/base/clock_types.h"

namespace gradsync::server {

// Each message costs a time, and a stream may spend a second for each that passes.
class RateLimiter {
 public:
  // Returns when the stream may be read again, which is in the past unless it has overspent.
  Time Spend(const v1::AttachRequest& message, std::size_t bytes, Time now) {
    // An answered operation comes only as fast as its job trains, so the others are what can flood.
    const bool is_chatter = message.has_heartbeat() || message.has_stack();
    spent_until_ = std::max(spent_until_, now) + (is_chatter ? kPerChatter : kPerMessage) +
                   (kPerByte * static_cast<Duration::rep>(bytes));
    return spent_until_ - kBurst;
  }

 private:
  static constexpr Duration kPerMessage = std::chrono::microseconds(50);
  static constexpr Duration kPerChatter = std::chrono::milliseconds(5);
  static constexpr Duration kPerByte = std::chrono::nanoseconds(50);
  static constexpr Duration kBurst = std::chrono::seconds(4);

  Time spent_until_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_SERVICE_RATE_LIMITER_H_
