// What keeps a coordinator's memory and time bounded, on a fake clock.

#include <gtest/gtest.h>
#include <sys/socket.h>

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "server/core/base/limits.h"
#include "server/core/state/timeline.h"
#include "server/os/descriptor.h"
#include "server/service/pending_connections.h"
#include "server/service/rate_limiter.h"

namespace gradsync::server {
namespace {

v1::Timeline TimelineOf(std::size_t members, std::uint64_t steps) {
  Timeline timeline(members);
  v1::PhaseTimes times;
  std::vector<const v1::PhaseTimes*> all(members, &times);
  all.back() = nullptr;
  for (std::uint64_t step = 0; step <= steps; ++step) {
    times.set_input_us(2 * step);
    timeline.Add(step, all, 0, Time() + (step * std::chrono::milliseconds(7)));
  }
  v1::Timeline described;
  timeline.Describe(described);
  return described;
}

TEST(TimelineTest, TheOverviewHoldsTheMeansOfEveryStep) {
  for (const std::uint64_t steps : {1, 64, 65, 1000, 50'000}) {
    const v1::Timeline timeline = TimelineOf(2, steps);
    EXPECT_LE(timeline.overview_size(), 64);
    EXPECT_EQ(timeline.recent_size(), std::min<std::uint64_t>(steps, 128));
    EXPECT_EQ(timeline.recent().rbegin()->first_step(), steps);
    std::uint64_t next = 1;
    for (const v1::StepSpan& span : timeline.overview()) {
      EXPECT_EQ(span.first_step(), next);
      EXPECT_EQ(span.step_us(), 7000);
      EXPECT_NEAR(span.input_us(0), (2 * next) + span.steps() - 1, 1);
      EXPECT_EQ(span.input_us(1), 0);
      next += span.steps();
    }
    EXPECT_EQ(next, steps + 1);
  }
}

TEST(TimelineTest, ALargerGroupKeepsFewerSteps) {
  EXPECT_EQ(TimelineOf(1024, 200).recent_size(), 64);
  EXPECT_EQ(TimelineOf(20'000, 20).recent_size(), 8);
}

TEST(AllowanceTest, AFloodIsSlowedAndAFastJobIsNot) {
  v1::AttachRequest heartbeat;
  heartbeat.mutable_heartbeat();
  RateLimiter flood;
  int read = 0;
  for (Time now; now < Time() + std::chrono::seconds(6); ++read) {
    now = std::max(now, flood.Spend(heartbeat, 0, now));
  }
  EXPECT_EQ(read, (4 + 6) * 200);

  v1::AttachRequest step;
  step.mutable_operation()->mutable_step();
  RateLimiter fast;
  for (Time now; now < Time() + std::chrono::seconds(10); now += std::chrono::microseconds(200)) {
    ASSERT_LE(fast.Spend(step, 1000, now), now);
  }
}

TEST(LobbyTest, AMuteConnectionIsClosedAtItsDeadline) {
  std::array<int, 2> ends = {};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
  const Descriptor ours(ends[0]);
  const Descriptor theirs(ends[1]);
  Counters counters;
  PendingConnections lobby(8, counters);
  lobby.Enter(ours.get(), Time());
  char byte = 0;
  lobby.Expire(Time() + kHelloDeadline - std::chrono::milliseconds(1));
  EXPECT_EQ(recv(theirs.get(), &byte, 1, 0), -1);
  lobby.Expire(Time() + kHelloDeadline);
  EXPECT_EQ(recv(theirs.get(), &byte, 1, 0), 0);
}

}  // namespace
}  // namespace gradsync::server
