// Limits how fast one stream may send, so that a flood of messages slows only the job that sends
// it.
#ifndef GRADSYNC_SERVER_SERVICE_RATE_LIMITER_H_
#define GRADSYNC_SERVER_SERVICE_RATE_LIMITER_H_

#include <algorithm>
#include <chrono>
#include <cstddef>

#include "gradsync/v1/worker.pb.h"
#include "server/core/base/clock_types.h"

namespace gradsync::server {

// A leaky bucket that is measured in time. Each message costs a duration, and the debt drains by
// one second each second. The stream must pause while its debt exceeds kBurst. Not thread-safe.
class RateLimiter {
 public:
  // Charges for a message of `bytes` bytes. Returns the time at which the stream may be read again,
  // which is not after `now` unless the stream is over its limit.
  Time Charge(const v1::AttachRequest& message, std::size_t bytes, Time now) {
    Duration cost = kPerMessage + CostOf(message) + (kPerByte * static_cast<Duration::rep>(bytes));
    for (const v1::AttachRequest& part : message.batch().messages())
      cost += kPerPart + CostOf(part);
    charged_until_ = std::max(charged_until_, now) + cost;
    return charged_until_ - kBurst;
  }

 private:
  // Operations are paced by training, and a fast job needs many. Nothing paces heartbeats and
  // stacks, so they cost more.
  static Duration CostOf(const v1::AttachRequest& message) {
    return message.has_heartbeat() || message.has_stack() ? kPerDiagnostic - kPerMessage
                                                          : Duration();
  }

  static constexpr Duration kPerMessage = std::chrono::microseconds(50);
  static constexpr Duration kPerPart = std::chrono::microseconds(5);  // Of a batch.
  static constexpr Duration kPerDiagnostic = std::chrono::milliseconds(5);
  static constexpr Duration kPerByte = std::chrono::nanoseconds(50);
  static constexpr Duration kBurst = std::chrono::seconds(4);

  // When the debt will have drained.
  Time charged_until_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_SERVICE_RATE_LIMITER_H_
