// Tests when differences between the ranks' fingerprints warn, and when they stop a job.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "tests/server/core/harness.h"

namespace gradsync::server {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class DriftTest : public testing::Test {
 protected:
  // Rank 2's second parameter has the norm `odd`, and the others' have 1.
  static void Round(FakeJob& job, int steps, const std::string& odd, std::uint32_t ranks = 3,
                    const std::string& more = "") {
    for (std::uint32_t rank = 3 - ranks; rank < 3; ++rank) {
      job.Send(rank, absl::StrCat("fingerprint { set: 1 steps: ", steps, " projections: [0, 0, 0] ",
                                  "norms: [0, ", rank == 2 ? odd : "1", ", nan] ", more, " }"));
    }
  }

  Harness harness_;
};

TEST_F(DriftTest, MustExceedRoundingTwiceRunning) {
  FakeJob job(harness_, {});
  job.Register();
  int steps = 0;
  for (const char* odd : {"1.00005", "1.00005", "1.1", "1", "nan"}) Round(job, steps += 100, odd);
  EXPECT_EQ(job.Findings(), "");
  Round(job, steps + 100, "1.001");
  EXPECT_EQ(job.Stop(), "replica-drift 2");
  EXPECT_THAT(job.Status().findings(0).parameters(), ElementsAre("b"));
  EXPECT_THAT(job.Findings(), HasSubstr("last agreed after 400 steps"));
}

TEST_F(DriftTest, RoundEndsWithoutTheRanksThatSendNoFingerprint) {
  FakeJob job(harness_, {.policies = "replica-drift=warn"});
  job.Register();
  Round(job, 0, "2", 2);
  Round(job, 1, "2", 2);
  for (int step = 0; step < 30; ++step) job.StepAll(R"(used: '\7')");
  EXPECT_THAT(job.Printed(), ElementsAre(HasSubstr("warning (replica-drift)")));
}

TEST_F(DriftTest, InAFrozenParameterOnlyWarnsAndHidesNoDriftInAnother) {
  FakeJob job(harness_, {});
  job.Register();
  for (const int steps : {0, 100}) Round(job, steps, "2", 3, R"(frozen: '\2')");
  EXPECT_THAT(job.Printed(), ElementsAre(AllOf(HasSubstr("warning"), HasSubstr("are frozen"))));
  for (const int steps : {200, 300}) Round(job, steps, "2");
  EXPECT_EQ(job.Stop(), "replica-drift 2");
}

TEST_F(DriftTest, InAParameterThatNeverHadAGradientOnlyWarns) {
  FakeJob job(harness_, {});
  job.Register();
  job.StepAll(R"(used: '\1')");
  for (const int steps : {0, 100}) Round(job, steps, "2");
  EXPECT_THAT(job.Findings(), HasSubstr("warning (replica-drift)"));
  EXPECT_EQ(job.Stop(), "");
}

TEST_F(DriftTest, AfterUnsyncedUpdatesOnlyWarnsUntilTheReplicasHaveAgreedAgain) {
  FakeJob job(harness_, {});
  job.Register();
  for (const int steps : {0, 100}) Round(job, steps, "2", 3, "unsynced_updates: 4");
  EXPECT_THAT(job.Printed(), ElementsAre(AllOf(HasSubstr("warning"), HasSubstr("no_sync"))));
  Round(job, 200, "1", 3, "unsynced_updates: 4");
  for (const int steps : {300, 400}) Round(job, steps, "2", 3, "unsynced_updates: 4");
  EXPECT_EQ(job.Stop(), "replica-drift 2");
}

TEST_F(DriftTest, BetweenStepsComparesOnlyEqualCountsOfBypassedUpdates) {
  FakeJob job(harness_, {});
  job.Register();
  const auto send = [&](std::uint32_t rank, int updates, int norm) {
    job.Send(rank, absl::StrCat("fingerprint { set: 1 between_steps: true bypass_site: 'a.py:7' ",
                                "projections: [0, 0, 0] norms: [0, 0, ", norm,
                                "] bypassed_updates: ", updates, " }"));
  };
  for (const int updates : {1, 2, 4}) send(0, updates, updates);
  for (const int updates : {1, 2}) send(1, updates, updates);
  EXPECT_EQ(job.Findings(), "");
  send(1, 4, 5);
  EXPECT_EQ(job.Stop(), "bypass 0 1");
  EXPECT_THAT(job.Findings(), AllOf(HasSubstr("a.py:7"), HasSubstr("--bypass average"),
                                    HasSubstr("--on-finding bypass=ignore")));
}

TEST_F(DriftTest, IgnoredBypassLetsTheReplicasDiffer) {
  FakeJob job(harness_, {.policies = "bypass=ignore"});
  job.Register();
  for (const int steps : {0, 100, 200}) Round(job, steps, "2", 3, "bypassed_updates: 1");
  EXPECT_EQ(job.Findings(), "");
}

}  // namespace
}  // namespace gradsync::server
