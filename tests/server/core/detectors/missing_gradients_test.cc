// Tests the record of missing gradients, and how policies change its finding.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "tests/server/core/harness.h"

namespace gradsync::server {
namespace {

using ::testing::IsEmpty;
using ::testing::SizeIs;

TEST(MissingGradientTest, IsAQuietNoteUnlessTheJobChoosesOtherwise) {
  for (const std::string action : {"", "ignore", "warn", "stop"}) {
    Harness harness;
    FakeJob job(harness, {.policies = action.empty() ? "" : "missing-gradient=" + action});
    job.Register();
    job.StepAll(R"(used: '\7')");
    for (int step = 0; step < 3 && job.Stop().empty(); ++step) {
      for (const std::uint32_t rank : {0, 1, 2}) {
        job.Operate(rank, job.Step(rank == 2 ? R"(used: '\3')" : R"(used: '\7')"));
      }
      if (action != "stop") job.TakeAll();
    }
    EXPECT_THAT(job.Printed(), SizeIs(action == "warn" || action == "stop" ? 1 : 0));
    EXPECT_THAT(job.Status().findings(), SizeIs(action == "ignore" ? 0 : 1));
    EXPECT_EQ(job.Stop(), action == "stop" ? "missing-gradient 2" : "");
    EXPECT_THAT(job.inbox(0).answers, IsEmpty());
    if (action == "stop") continue;
    EXPECT_EQ(job.Status().sets(0).missing_gradients(0).ShortDebugString(),
              "parameter: \"c\" steps: 3 ranks: 2 first_step: 1 last_step: 3 wasted_bytes: 48");
  }
}

}  // namespace
}  // namespace gradsync::server
