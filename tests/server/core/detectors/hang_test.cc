// Tests jobs that stand still: hung on every rank, suspended, or ended by their launcher.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <string>

#include "tests/server/core/harness.h"

namespace gradsync::server {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;
using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

class PauseTest : public testing::Test {
 protected:
  void Train(FakeJob& job) {
    harness_.Run(1s);
    job.Register();
    for (int step = 0; step < 3; ++step) job.StepAll();
  }

  // Lets time pass, in which each rank answers requests for its stack with `stack(tick)`.
  template <typename Stack>
  void RunAnswering(FakeJob& job, Duration duration, Stack stack) {
    for (int tick = 0; tick < duration / kTickInterval; ++tick) {
      harness_.Run(kTickInterval);
      for (std::uint32_t rank = 0; rank < job.size(); ++rank) {
        if (std::exchange(job.inbox(rank).stack_requests, 0) == 0) continue;
        job.Send(rank, absl::StrCat("stack { text: '", stack(tick), "' }"));
      }
    }
  }
  void Hang(FakeJob& job, Duration duration) {
    RunAnswering(job, duration, [](int tick) {
      return absl::StrCat(R"(data.py:9 in read_shard\nanother thread:\n  log.py:)", tick);
    });
  }

  Harness harness_;
};

TEST_F(PauseTest, HangOfAllRanksIsWarnedOfWithGroupedStacksAndNeverStopsTheJob) {
  FakeJob job(harness_, {.hello = "has_stacks: true"});
  Train(job);
  Hang(job, 39s);
  EXPECT_THAT(job.Printed(), IsEmpty());
  EXPECT_EQ(job.Status().summary().since_last_step_ms(), 39'000);
  Hang(job, 3s);
  EXPECT_THAT(job.Printed(), ElementsAre(AllOf(HasSubstr("no rank has made progress for 40 s"),
                                               HasSubstr("ranks 0-2: alive"),
                                               HasSubstr("data.py:9 in read_shard"))));
  Hang(job, 35min);
  EXPECT_THAT(job.Printed(), SizeIs(3));
  EXPECT_EQ(job.Stop(), "");
}

TEST_F(PauseTest, HangStopsTheJobAtTheUsersTimeout) {
  FakeJob job(harness_, {.hang_timeout_ms = 20'000, .hello = "has_stacks: true"});
  Train(job);
  Hang(job, 19s);
  EXPECT_EQ(job.Stop(), "");
  Hang(job, 3s);
  EXPECT_EQ(job.Stop(), "stall");
}

TEST_F(PauseTest, RanksWhoseStacksMoveAreBusyAndTheirPauseBecomesUsual) {
  FakeJob job(harness_, {.hello = "has_stacks: true"});
  Train(job);
  RunAnswering(job, 100s, [](int tick) { return absl::StrCat("evaluate.py:", tick); });
  job.StepAll();
  Hang(job, 290s);
  EXPECT_THAT(job.Printed(), IsEmpty());
  Hang(job, 20s);
  EXPECT_THAT(job.Printed(), ElementsAre(HasSubstr("before this one took 100 s")));
}

TEST_F(PauseTest, LoopThatSpinsForEverIsWarnedOfInTheEnd) {
  FakeJob job(harness_, {.hello = "has_stacks: true"});
  Train(job);
  RunAnswering(job, 402s, [](int tick) { return absl::StrCat("retry.py:", tick); });
  EXPECT_THAT(job.Printed(), ElementsAre(HasSubstr("no rank has made progress")));
}

TEST_F(PauseTest, ActivityOnOneRankIsProgress) {
  FakeJob job(harness_, {});
  Train(job);
  for (int batch = 1; batch < 20; ++batch) {
    job.Send(1, absl::StrCat("heartbeat { activity: ", batch, " }"));
    harness_.Run(30s);
  }
  EXPECT_THAT(job.Printed(), IsEmpty());
}

TEST_F(PauseTest, TimeInWhichAllRanksWereSuspendedDoesNotCount) {
  FakeJob job(harness_, {.timeout_ms = 30'000, .hang_timeout_ms = 30'000, .launcher = true});
  Train(job);
  for (const std::uint32_t rank : {0, 1}) job.Operate(rank, job.Step());
  for (const std::uint32_t rank : {0, 1, 2}) harness_.Freeze(job.stream(rank));
  harness_.Run(10min);
  EXPECT_THAT(job.Printed(), ElementsAre(HasSubstr("warning (rank-silent)")));
  for (const std::uint32_t rank : {0, 1, 2}) harness_.Thaw(job.stream(rank));
  harness_.Run(29s);
  job.Operate(2, job.Step());
  EXPECT_EQ(FakeJob::OnlySet(job.TakeAll()).step(), 3);
}

TEST_F(PauseTest, WaitThatARankTimedAcrossASuspensionOfEverythingDoesNotCount) {
  FakeJob job(harness_, {.timeout_ms = 30'000});
  harness_.Run(1s);
  job.Operate(0, "request: 1 framework_collective {}");
  harness_.Block(job.stream(0), "request: 1");
  harness_.Suspend(10min);
  harness_.Run(25s);
  EXPECT_EQ(job.Stop(), "");
  harness_.Run(10s);
  EXPECT_EQ(job.Stop(), "stall 1 2");
}

TEST_F(PauseTest, FrozenRankStopsTheJobOnlyAtTheTimeoutThatTheScriptLastSet) {
  FakeJob job(harness_, {.timeout_ms = 30'000});
  harness_.Freeze(job.stream(2));
  for (const std::uint32_t rank : {0, 1}) {
    job.Send(rank, "set_timeout { timeout_ms: 300000 }");
    job.Operate(rank, kBarrier);
  }
  harness_.Run(299s);
  EXPECT_EQ(job.Stop(), "");
  harness_.Run(2s);
  EXPECT_EQ(job.Stop(), "rank-silent 2");
}

TEST_F(PauseTest, SignalToTheLauncherIsRecordedThoughTheRanksThenFinish) {
  FakeJob job(harness_, {.launcher = true});
  harness_.Send(job.launcher(), "shutdown { signal: 15 }");
  for (const std::uint32_t rank : {0, 1, 2}) job.Send(rank, "goodbye {}");
  EXPECT_EQ(job.Status().state(), v1::JOB_STATE_SIGNALLED);
  EXPECT_EQ(job.Status().summary().headline(), "ended by SIGTERM (signal 15)");
}

TEST_F(PauseTest, SignalThatKillsAFinishedRankIsRecorded) {
  FakeJob job(harness_, {.launcher = true});
  for (const std::uint32_t rank : {0, 1, 2}) job.Send(rank, "goodbye {}");
  job.Exit(1, "signal: 9");
  EXPECT_EQ(job.Status().summary().signal(), 9);
}

TEST_F(PauseTest, RanksThatTheirLauncherRestartsHaveNotDied) {
  FakeJob job(harness_, {.launcher = true});
  harness_.Send(job.launcher(), "shutdown {}");
  job.Exit(1, "signal: 15");
  harness_.Run(2s);
  EXPECT_THAT(job.Printed(), IsEmpty());
  EXPECT_EQ(job.Status().state(), v1::JOB_STATE_SUPERSEDED);
}

}  // namespace
}  // namespace gradsync::server
