// Checks the limit on what a stream may send, on a fake clock.

#include "server/service/rate_limiter.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>

namespace gradsync::server {
namespace {

TEST(RateLimiterTest, AFloodIsSlowedAndAFastJobIsNot) {
  v1::AttachRequest heartbeat;
  heartbeat.mutable_heartbeat();
  RateLimiter flood;
  int read = 0;
  for (Time now; now < Time() + std::chrono::seconds(6); ++read) {
    now = std::max(now, flood.Charge(heartbeat, 0, now));
  }
  EXPECT_EQ(read, (4 + 6) * 200);

  v1::AttachRequest step;
  step.mutable_operation()->mutable_step();
  RateLimiter fast;
  for (Time now; now < Time() + std::chrono::seconds(10); now += std::chrono::microseconds(200)) {
    ASSERT_LE(fast.Charge(step, 1000, now), now);
  }
}

}  // namespace
}  // namespace gradsync::server
