// Checks that a timeline describes any number of steps in bounded space.

#include "server/core/state/timeline.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <vector>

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

}  // namespace
}  // namespace gradsync::server
