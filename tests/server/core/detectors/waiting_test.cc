// Tests the detectors that read who waits for whom: stalls, deadlocks, and sends and receives that
// find no partner.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <string>
#include <utility>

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

constexpr const char* kAllUsed = R"(used: '\7')";
constexpr const char* kBlocking =
    "framework_collective { description: 'all_reduce' blocking: true }";

class WaitingTest : public testing::Test {
 protected:
  void Train(FakeJob& job, int steps, Duration each = 100ms) {
    job.Register();
    for (int step = 0; step < steps; ++step) {
      harness_.Run(each);
      job.StepAll(kAllUsed);
    }
  }

  // Ranks 0 and 1 finish a step, and then wait for rank 2 for the time `by`.
  void WaitForLastRank(FakeJob& job, Duration by) {
    for (const std::uint32_t rank : {0, 1}) job.Operate(rank, job.Step(kAllUsed));
    harness_.Run(by);
  }
  static void CatchUp(FakeJob& job) {
    job.Operate(2, job.Step(kAllUsed));
    job.TakeAll();
  }

  // Begins a send or a receive, and blocks on it.
  void Transfer(FakeJob& job, std::uint32_t rank, const std::string& fields,
                const std::string& wait = "") {
    job.Send(rank, "peer_transfer { " + fields + " }");
    harness_.Block(job.stream(rank),
                   absl::StrCat("description: 'a transfer' transfer { ", fields, " } ", wait));
  }

  Harness harness_;
};

TEST_F(WaitingTest, WarningComesAtTenSecondsAndAgainAsTheStallGrows) {
  FakeJob job(harness_, {});
  Train(job, 3);
  WaitForLastRank(job, 9950ms);
  EXPECT_THAT(job.Printed(), IsEmpty());
  harness_.Run(50ms);
  EXPECT_THAT(job.Printed(),
              ElementsAre(AllOf(HasSubstr("warning (stall)"), HasSubstr("waited 10 s for rank 2"),
                                HasSubstr("stops in 30 min"))));
  harness_.Run(49950ms);
  EXPECT_THAT(job.Printed(), SizeIs(1));
  harness_.Run(50ms);
  EXPECT_THAT(job.Printed(), SizeIs(2));
  CatchUp(job);
  EXPECT_EQ(job.Stop(), "");
}

TEST_F(WaitingTest, SlowStepsAndStartUpRaiseTheThreshold) {
  for (const auto& [steps, threshold] : {std::pair(1, 60s), std::pair(4, 20s)}) {
    FakeJob job(harness_, {.name = absl::StrCat("after ", steps)});
    Train(job, steps, 4s);
    WaitForLastRank(job, threshold - kTickInterval);
    EXPECT_THAT(job.Printed(), IsEmpty());
    harness_.Run(kTickInterval);
    EXPECT_THAT(job.Printed(), SizeIs(1));
  }
}

TEST_F(WaitingTest, RepeatsAreFoldedButCounted) {
  FakeJob job(harness_, {.stall_warning_ms = 1000});
  Train(job, 0);
  for (int time = 1; time <= 11; ++time) {
    WaitForLastRank(job, 1500ms);
    CatchUp(job);
    harness_.Run(kTickInterval);
    EXPECT_THAT(job.Printed(), SizeIs(time < 10 ? 1 : 2));
  }
  EXPECT_THAT(job.Printed().back(), HasSubstr("Found 10 times"));
  ASSERT_THAT(job.Status().findings(), SizeIs(1));
  EXPECT_EQ(job.Status().findings(0).count(), 11);
}

TEST_F(WaitingTest, OnlyTheLateRankIsAskedForItsStackAndOneThatNeverComesIsNotAwaitedLong) {
  for (const bool answers : {true, false}) {
    Harness harness;
    FakeJob job(harness, {.stall_warning_ms = 2000, .hello = "has_stacks: true"});
    for (const std::uint32_t rank : {0, 1}) job.Operate(rank, kBarrier);
    harness.Run(2s);
    EXPECT_EQ(job.inbox(0).stack_requests, 0);
    EXPECT_EQ(job.inbox(2).stack_requests, 1);
    EXPECT_THAT(job.Printed(), IsEmpty());
    if (answers) job.Send(2, "stack { text: 'train.py:8 in load' }");
    harness.Run(answers ? 50ms : 450ms);
    EXPECT_THAT(job.Printed(),
                ElementsAre(HasSubstr(answers ? "\n    train.py:8 in load" : "rank 2")));
  }
}

TEST_F(WaitingTest, PolicyDecidesAtTheWarningButTheTimeoutAlwaysStops) {
  FakeJob ignoring(
      harness_,
      {.name = "a", .timeout_ms = 5000, .stall_warning_ms = 1000, .policies = "stall=ignore"});
  FakeJob stopping(harness_, {.name = "b", .stall_warning_ms = 1000, .policies = "stall=stop"});
  for (FakeJob* job : {&ignoring, &stopping}) job->Operate(0, kBarrier);
  harness_.Run(1s);
  EXPECT_EQ(stopping.Stop(), "stall 1 2");
  harness_.Run(3950ms);
  EXPECT_EQ(ignoring.Findings(), "");
  harness_.Run(50ms);
  EXPECT_EQ(ignoring.Stop(), "stall 1 2");
}

TEST_F(WaitingTest, ToleratedSilenceStopsOnlyAtTheTimeoutAndIsNoStall) {
  FakeJob job(harness_, {.timeout_ms = 90'000, .policies = "rank-silent=warn"});
  Train(job, 3);
  harness_.Freeze(job.stream(2));
  WaitForLastRank(job, 89s);
  EXPECT_THAT(job.Printed(), ElementsAre(HasSubstr("warning (rank-silent): rank 2")));
  harness_.Run(1s);
  EXPECT_EQ(job.Stop(), "rank-silent 2");
}

TEST_F(WaitingTest, TheSilenceTimeoutStopsAJobForAFrozenRank) {
  FakeJob job(harness_, {.silence_timeout_ms = 30'000});
  Train(job, 3);
  harness_.Freeze(job.stream(2));
  WaitForLastRank(job, 29s);
  EXPECT_THAT(job.Printed(), ElementsAre(HasSubstr("warning (rank-silent): rank 2")));
  harness_.Run(2s);
  EXPECT_EQ(job.Stop(), "rank-silent 2");
}

TEST_F(WaitingTest, TheSilenceTimeoutSparesARankThatIsOnlyBusy) {
  FakeJob job(harness_, {.silence_timeout_ms = 30'000});
  Train(job, 3);
  WaitForLastRank(job, 200s);
  EXPECT_THAT(job.Printed(), testing::Each(HasSubstr("warning (stall)")));
}

TEST_F(WaitingTest, AnnouncementIsWarnedOfButStopsTheJobOnlyIfItIsWaitedFor) {
  FakeJob job(harness_, {.ranks = 2, .timeout_ms = 4000, .stall_warning_ms = 2000});
  job.Operate(0, "request: 1 framework_collective {}");
  harness_.Run(10s);
  EXPECT_THAT(job.Printed(), ElementsAre(AllOf(HasSubstr("rank 1"), Not(HasSubstr("stops in")))));
  harness_.Block(job.stream(0), "request: 1 on_device: true");
  harness_.Run(4s);
  EXPECT_EQ(job.Stop(), "stall 1");
}

TEST_F(WaitingTest, StuckTransportIsSaidToBeThatAndTimedFromTheLastArrival) {
  FakeJob job(harness_, {.stall_warning_ms = 3000});
  job.Register();
  for (const std::uint32_t rank : {0, 1})
    harness_.Block(job.stream(rank), "description: 'the sum'");
  WaitForLastRank(job, 2s);
  CatchUp(job);
  harness_.Block(job.stream(2), "description: 'the sum'");
  harness_.Run(2950ms);
  EXPECT_THAT(job.Printed(), IsEmpty());
  harness_.Run(50ms);
  EXPECT_THAT(job.Printed(),
              ElementsAre(HasSubstr("all ranks have arrived at the sum, but the transport")));
  EXPECT_THAT(job.Status().findings(0).culprits(), IsEmpty());
}

TEST_F(WaitingTest, RanksThatWaitForEachOtherAcrossGroupsAreADeadlock) {
  for (const std::string how : {"blocking", "awaited", "asynchronous", "concurrent"}) {
    Harness harness;
    FakeJob job(harness, {});
    for (const std::uint32_t rank : {0, 1}) job.Operate(rank, kBlocking);
    job.Send(2, "open_group { handle: 1 name: 'pair' ranks: [1, 2] }");
    job.Operate(2, absl::StrCat("group: 1 request: 1 concurrent: ", how == "concurrent", " ",
                                how[0] == 'a' ? "framework_collective {}" : kBlocking));
    if (how == "awaited") harness.Block(job.stream(2), "group: 1 request: 1");
    harness.Run(300ms);
    const bool proven = how == "blocking" || how == "awaited";
    EXPECT_EQ(job.Stop(), proven ? "operation-mismatch 2" : "") << how;
    EXPECT_EQ(job.Findings().find("waiting for rank 1 at") != std::string::npos, proven);
  }
}

TEST_F(WaitingTest, RankThatRunsIntoADeadlockLateStillMakesTheMajority) {
  FakeJob job(harness_, {});
  job.Operate(1, kBlocking);
  job.Send(2, "open_group { handle: 1 ranks: [1, 2] }");
  job.Operate(2, absl::StrCat("group: 1 ", kBlocking));
  harness_.Run(200ms);
  job.Operate(0, kBlocking);
  harness_.Run(50ms);
  EXPECT_EQ(job.Stop(), "operation-mismatch 2");
}

TEST_F(WaitingTest, ChainOfWaitsIsNoDeadlock) {
  FakeJob job(harness_, {});
  job.Operate(0, kBlocking);
  Transfer(job, 1, "peer: 2 count: 1");
  harness_.Run(5s);
  EXPECT_EQ(job.Findings(), "");
}

TEST_F(WaitingTest, SendsAndReceivesDeadlockOnlyIfNoPartnerHasBegun) {
  const auto stop = [&](const std::string& first, const std::string& second) {
    FakeJob job(harness_, {.name = first + second, .ranks = 2});
    Transfer(job, 0, first);
    Transfer(job, 1, second);
    harness_.Run(300ms);
    return job.Stop();
  };
  const std::string send = "send: true peer: 1 count: 1 ";
  EXPECT_EQ(stop(send, "send: true peer: 0 count: 1"), "operation-mismatch 0 1");
  EXPECT_EQ(stop("peer: 1 count: 1", "count: 1"), "operation-mismatch 0 1");
  EXPECT_EQ(stop(send + "tag: 1", "peer: 0 count: 1 tag: 2"), "operation-mismatch 0 1");
  EXPECT_EQ(stop(send + "bytes: 8", "peer: 0 count: 1 bytes: 4"), "operation-mismatch 0 1");
  EXPECT_EQ(stop(send + "bytes: 4", "peer: 0 count: 1 bytes: 8 exact: true"),
            "operation-mismatch 0 1");
  EXPECT_EQ(stop(send + "bytes: 4", "peer: 0 count: 1 bytes: 8"), "");
  EXPECT_EQ(stop(send, "count: 1"), "");
}

TEST_F(WaitingTest, ReceiveFromAnySourceIsNoDeadlockWhileAnyRankIsFree) {
  FakeJob job(harness_, {});
  Transfer(job, 0, "count: 1");
  job.Operate(1, kBlocking);
  harness_.Run(2s);
  EXPECT_EQ(job.Stop(), "");
  job.Operate(2, kBlocking);
  harness_.Run(300ms);
  EXPECT_EQ(job.Stop(), "operation-mismatch 0");
}

TEST_F(WaitingTest, TransferWhosePeerHasFinishedNamesThatPeer) {
  FakeJob job(harness_, {});
  job.Send(2, "goodbye {}");
  Transfer(job, 0, "send: true peer: 2 count: 1");
  harness_.Run(300ms);
  EXPECT_EQ(job.Stop(), "rank-left 2");
  EXPECT_THAT(job.Findings(), HasSubstr("needs it at a transfer"));
}

TEST_F(WaitingTest, FinishedRankIsKeptUntilItsLastOperationsHaveBeenCompared) {
  FakeJob job(harness_, {.ranks = 2});
  job.Operate(0, "framework_collective {}");
  job.Send(0, "goodbye {}");
  harness_.Run(1s);
  EXPECT_FALSE(job.inbox(0).closed);
  job.Operate(1, "framework_collective {}");
  harness_.Run(kTickInterval);
  EXPECT_TRUE(job.inbox(0).closed && job.inbox(0).status.ok());
}

}  // namespace
}  // namespace gradsync::server
