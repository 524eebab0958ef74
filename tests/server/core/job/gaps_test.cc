// Tests how the core follows a job whose reports come late, in batches, or not at all.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <string>

#include "server/ctl/status_text.h"
#include "tests/server/core/harness.h"

namespace gradsync::server {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

constexpr const char* kStepMessage =
    R"(operation { step { reports { set: 1 used: '\7' times { forward_us: 9 } } } })";

// A batch of a registration and `steps` steps that took 10 ms each, all of them answered.
std::string BatchOfSteps(int steps) {
  std::string text =
      "batch { messages { age_us: 999999 operation { register_set { " + Parameters(3) + " } } }";
  for (int step = 0; step < steps; ++step) {
    absl::StrAppend(&text, " messages { age_us: ", (steps - step) * 10'000, " ", kStepMessage,
                    " }");
  }
  return absl::StrCat(text, " marks { decided: ", steps + 1, " } }");
}

TEST(GapsTest, BatchesKeepEachStepsOwnTime) {
  Harness harness;
  FakeJob job(harness, {});
  harness.Run(2s);
  for (const std::uint32_t rank : {0, 1, 2}) job.Send(rank, BatchOfSteps(20));
  EXPECT_EQ(job.Status().summary().steps(), 20);
  EXPECT_EQ(job.Status().summary().step_us(), 10'000);
  EXPECT_THAT(job.Status().gaps(), testing::IsEmpty());
}

TEST(GapsTest, RankThatIsCutOffButVotesIsNeitherWaitedForNorBlamed) {
  Harness harness;
  FakeJob job(harness, {.timeout_ms = 8000, .launcher = true, .policies = "rank-silent=stop"});
  job.Register();
  job.StepAll();
  job.CutOff(1);
  harness.Break(job.stream(1));
  for (int step = 0; step < 400; ++step) {
    job.StepAll();
    harness.Run(250ms);
  }
  EXPECT_THAT(job.Printed(), testing::ElementsAre(testing::HasSubstr("rank 1 is cut off")));
  EXPECT_EQ(job.Status().summary().steps(), 401);
  EXPECT_THAT(RenderStatus(harness.core().Status("")),
              testing::HasSubstr("gap in the record: 400 steps from step 1\n"));
  job.Send(0, "transport_failure {}");
  job.Exit(2, "signal: 9");
  EXPECT_EQ(job.Stop(), "rank-died 2");
}

TEST(GapsTest, FindingOfADeathWaitsForTheOthersBatchesAndHasTheTrueCount) {
  Harness harness;
  FakeJob job(harness, {.ranks = 2, .launcher = true, .hello = "delays_messages: true"});
  job.Exit(1, "signal: 9");
  EXPECT_EQ(job.inbox(0).prompts, 1);
  EXPECT_EQ(job.Stop(), "");
  job.Send(0, BatchOfSteps(7));
  job.Send(0, "heartbeat { prompted: true }");
  EXPECT_THAT(job.Findings(),
              testing::HasSubstr("rank 1 was killed by SIGKILL (signal 9) after 7 steps"));
}

TEST(GapsTest, RankThatExitsBeforeItsLastBatchIsNotMissed) {
  Harness harness;
  FakeJob job(harness, {.ranks = 2, .launcher = true, .hello = "delays_messages: true"});
  harness.Send(job.stream(0), absl::StrCat("operation { ", kBarrier, " }"));
  harness.Break(job.stream(1));
  job.Exit(1, "");
  job.Send(0, "batch { messages { heartbeat { prompted: true } } marks { decided: 1 } }");
  harness.Run(100s);
  EXPECT_EQ(job.Findings(), "");
}

TEST(GapsTest, RankThatExitsWithoutAGoodbyeIsMissedOnceThatIsCertain) {
  for (const bool is_refused : {true, false}) {
    Harness harness;
    FakeJob job(harness, {.ranks = 2, .launcher = true});
    harness.Break(job.stream(1));
    job.Exit(1, "");
    job.Operate(0, kBarrier);
    harness.Run(900ms);
    EXPECT_EQ(job.Stop(), "");
    is_refused ? job.Send(0, "vote_refused {}") : harness.Run(100ms);
    EXPECT_EQ(job.Stop(), "rank-left 1");
  }
}

TEST(GapsTest, EmptyCoordinatorTakesAJobUpWhereItIs) {
  Harness harness;
  FakeJob job(harness, {.ranks = 2, .absent = {0, 1}});
  std::vector<StreamId> streams;
  for (const int rank : {0, 1}) {
    const int steps = 500 + (2 * rank);
    streams.push_back(harness.Connect(absl::StrCat(
        "hello { protocol_version: 3 job { name: 'job' launch_id: 7 world_size: 2 } process { "
        "rank: ",
        rank, " } attempt { incarnation: 1 number: 1 } resume { steps: ", steps,
        " groups { open { name: 'world' } decided: ", steps + 1,
        " last_set: 1 sets { set: 1 steps: ", steps, " declaration { ", Parameters(3),
        " } plan { version: 4 buckets { parameters: [0, 1, 2] launch: 1 } } } } } }")));
  }
  for (int step = 0; step < 5; ++step) harness.Send(streams[0], kStepMessage);
  for (int step = 0; step < 3; ++step) harness.Send(streams[1], kStepMessage);
  const v1::JobStatus status = job.Status();
  EXPECT_EQ(status.sets(0).steps(), 505);
  EXPECT_EQ(status.summary().steps(), 505);
  EXPECT_EQ(status.sets(0).plan_version(), 4);
  ASSERT_EQ(status.gaps_size(), 1);
  EXPECT_EQ(status.gaps(0).ShortDebugString(), "steps: 502");
}

}  // namespace
}  // namespace gradsync::server
