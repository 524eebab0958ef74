// Collectives' arguments, missing and non-finite gradients, drift, and devices.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <string>
#include <utility>
#include <vector>

#include "tests/server/core/harness.h"

namespace gradsync::server {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::SizeIs;
using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

// The stop after ranks 0 and 2 make the `usual` call, and rank 1 the `odd` one.
std::string StopAfter(const std::string& usual, const std::string& odd,
                      const std::string& policies = "") {
  Harness harness;
  FakeJob job(harness, {.policies = policies});
  for (const std::uint32_t rank : {0, 1, 2}) {
    job.Operate(rank, "framework_collective { blocking: true " + (rank == 1 ? odd : usual) + " }");
  }
  EXPECT_EQ(job.inbox(0).answers.empty(), !job.Stop().empty());
  return job.Stop();
}

TEST(ArgumentsTest, OnlyWhatIsWrongIsRejected) {
  const std::string six = "dtype: 'float32' sends: 6 receives: 6 ";
  for (const auto& [usual, odd] : std::vector<std::pair<std::string, std::string>>{
           {six + "call_site: 'a' description: '[6]'",
            six + "call_site: 'b' description: '[2, 3]'"},
           {six, "dtype: 'float32' sends: 6"},
           {six + "common_shape { sizes: [2, 3] }", six + "common_shape { sizes: [1, 2, 3] }"},
           {six + "common_shape { sizes: [2, 3] }", six + "common_shape { sizes: 6 }"},
           {"dtype: 'int64' sends: [1, 0, 1] receives: [1, 0, 1]", "sends: 0 receives: 0"},
           {"sends: 2 receives: [2, 5, 2]", "sends: 5 receives: [2, 5, 2]"}}) {
    EXPECT_EQ(StopAfter(usual, odd), "") << usual << " against " << odd;
  }
  for (const auto& [usual, odd] : std::vector<std::pair<std::string, std::string>>{
           {"signature: 'all_reduce (sum)'", "signature: 'all_reduce (max)'"},
           {six, "dtype: 'int32' sends: 6 receives: 6"},
           {six, "dtype: 'float32' sends: 5 receives: 5"},
           {six + "common_shape { sizes: [2, 3] }", six + "common_shape { sizes: [3, 2] }"},
           {"sends: 2 receives: 2", "sends: [3, 2, 1] receives: 2"}}) {
    EXPECT_EQ(StopAfter(usual, odd), "operation-mismatch 1") << usual << " against " << odd;
    EXPECT_EQ(StopAfter(usual, odd, "operation-mismatch=warn"), "");
  }
}

TEST(ArgumentsTest, NoPolicyLetsAStepMeetACollective) {
  Harness harness;
  FakeJob job(harness, {.ranks = 2, .policies = "operation-mismatch=ignore"});
  job.Register();
  job.Operate(0, job.Step());
  job.Operate(1, "framework_collective {}");
  EXPECT_EQ(job.Stop(), "operation-mismatch 1");
}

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

class NonFiniteTest : public testing::Test {
 protected:
  void See(std::uint32_t rank, int step, const std::string& parameter) {
    job_.Send(rank, absl::StrCat("non_finite { model: 'Net' step: ", step, " parameters: '",
                                 parameter, "' parameter_count: 1 }"));
  }

  Harness harness_;
  FakeJob job_{harness_, {}};
};

TEST_F(NonFiniteTest, EarliestStepWinsInAnyOrderAndItsSpreadIsNoNews) {
  See(0, 8, "body");
  See(1, 7, "head");
  harness_.Run(1s);
  See(2, 8, "body");
  harness_.Run(1s);
  EXPECT_THAT(job_.Printed(), ElementsAre(AllOf(HasSubstr("rank 1 had NaN"), HasSubstr("step 7"),
                                                HasSubstr("head"), Not(HasSubstr("body")))));
  for (const std::uint32_t rank : {0, 1, 2}) See(rank, 20, "body");
  harness_.Run(1s);
  EXPECT_THAT(job_.Printed().back(), HasSubstr("every rank had"));
}

TEST_F(NonFiniteTest, IsToldBeforeTheJobEnds) {
  See(1, 7, "head");
  job_.Send(0, "goodbye {}");
  EXPECT_THAT(job_.Printed(), SizeIs(1));
}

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

TEST_F(DriftTest, RoundEndsWithoutTheRanksThatAbstain) {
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

TEST(NonFiniteUpdateTest, StopsWithTheOriginThoughThatWasRoutineAndCameSecond) {
  Harness harness;
  FakeJob job(harness, {});
  job.Send(0, "non_finite_update { model: 'Net' step: 8 outcome: UPDATE_OUTCOME_PREVENTED }");
  job.Send(2, "non_finite { model: 'Net' step: 7 parameters: 'b' quiet: true }");
  job.Send(2, "non_finite_update { model: 'Net' step: 7 outcome: UPDATE_OUTCOME_APPLIED }");
  harness.Run(1s);
  EXPECT_EQ(job.Stop(), "non-finite 2");
  EXPECT_THAT(job.Printed(), ElementsAre(HasSubstr("spoiled from step 7 on")));
}

TEST(DeviceTest, OneGpuMayServeSeveralGroupsButOneMemberOfEach) {
  Harness harness;
  FakeJob job(harness, {});
  job.Send(0, "device_claim { gpu: 'x' description: 'on cuda:0' }");
  job.Send(0, "device_claim { gpu: 'x' }");
  job.Send(1, "open_group { handle: 1 ranks: [1, 2] }");
  job.Send(1, "device_claim { group: 1 gpu: 'x' }");
  job.Send(1, "device_claim { gpu: 'y' }");
  EXPECT_EQ(job.Findings(), "");
  job.Send(2, "device_claim { gpu: 'x' }");
  EXPECT_EQ(job.Stop(), "bad-device 0 2");
  EXPECT_THAT(job.Findings(), HasSubstr("on cuda:0"));
}

TEST(DeviceTest, RankWithoutAGpuStopsTheJobAtOnce) {
  Harness harness;
  FakeJob job(harness, {});
  job.Send(2, "goodbye { error: 'invalid device ordinal' device_problem: 'it sees 2 GPUs' }");
  EXPECT_EQ(job.Stop(), "bad-device 2");
  EXPECT_THAT(job.Findings(), AllOf(HasSubstr("it sees 2 GPUs"), HasSubstr("invalid device")));
}

}  // namespace
}  // namespace gradsync::server
