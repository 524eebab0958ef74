// Tests how streams and jobs begin and end, and which rank is blamed when ranks leave, die, freeze
// or stall.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <string>

#include "tests/server/core/harness.h"

namespace gradsync::server {
namespace {

using ::absl::StatusCode;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;
using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

constexpr const char* kTransportFailure = "transport_failure { error: 'connection reset' }";

class LifecycleTest : public testing::Test {
 protected:
  // Connects a job with these options, and returns the status that rank 0's stream is closed with,
  // if it is refused.
  StatusCode StatusOfHello(const JobOptions& options) {
    return FakeJob(harness_, options).inbox(0).status.code();
  }

  Harness harness_;
};

TEST_F(LifecycleTest, RefusedHellosDisturbNobody) {
  FakeJob job(harness_, {.generation = 1, .launcher = true});
  EXPECT_EQ(StatusOfHello({.generation = 1, .launcher = true}), StatusCode::kAlreadyExists);
  EXPECT_EQ(StatusOfHello({.launch_id = 8, .generation = 2}), StatusCode::kAlreadyExists);
  EXPECT_EQ(StatusOfHello({.ranks = 4, .generation = 1}), StatusCode::kFailedPrecondition);
  EXPECT_EQ(StatusOfHello({.generation = 0}), StatusCode::kFailedPrecondition);
  const auto first_message = [&](const std::string& text) {
    return harness_.inbox(harness_.Connect(text)).status.code();
  };
  EXPECT_EQ(first_message("hello { protocol_version: 2 }"), StatusCode::kFailedPrecondition);
  for (const char* text :
       {"", "heartbeat {}", "hello { protocol_version: 3 job { world_size: 1 } process {} }",
        "hello { protocol_version: 3 job { name: 'x' world_size: 4000000000 } process {} }",
        "hello { protocol_version: 3 job { name: 'x' world_size: 1 } process { rank: 1 } }"}) {
    EXPECT_EQ(first_message(text), StatusCode::kInvalidArgument) << text;
  }
  EXPECT_EQ(first_message("launcher_hello { protocol_version: 3 job { name: 'x' world_size: 2 } "
                          "processes {} processes {} }"),
            StatusCode::kInvalidArgument);
  EXPECT_EQ(job.Register().set(), 1);
  EXPECT_EQ(job.Findings(), "");
  EXPECT_THAT(harness_.core().Status("").jobs(), SizeIs(1));
}

// A job of three local ranks, under a launcher that cannot report their exits.
class ExecTest : public LifecycleTest {
 protected:
  void Kill(std::uint32_t rank) {
    harness_.EndProcess(100 + rank);
    harness_.Freeze(job_.stream(rank));
    harness_.Break(job_.stream(rank));
  }

  FakeJob job_{harness_, {.pid_space = "here"}};
  const StreamId launcher_ = harness_.Connect(
      "launcher_hello { protocol_version: 3 job { name: 'job' launch_id: 7 world_size: 3 } }");
};

TEST_F(ExecTest, LauncherPrintsTheFirstDeathWithItsStep) {
  job_.Register();
  job_.StepAll();
  job_.StepAll();
  for (const std::uint32_t rank : {2, 1}) Kill(rank);
  harness_.Run(500ms);
  EXPECT_EQ(job_.Stop(), "rank-died 2");
  const v1::Notice notice = harness_.inbox(launcher_).notices.back();
  EXPECT_TRUE(notice.print());
  EXPECT_EQ(notice.finding().step(), 2);
  EXPECT_FALSE(job_.inbox(0).notices.back().print());
}

TEST_F(ExecTest, SignalThatEndsEveryRankIsNoFault) {
  Kill(1);
  harness_.Run(200ms);
  harness_.Send(launcher_, "shutdown { signal: 15 }");
  harness_.Run(200ms);
  for (const std::uint32_t rank : {0, 2}) Kill(rank);
  harness_.Run(10s);
  EXPECT_EQ(job_.Findings(), "");
  EXPECT_EQ(job_.Status().state(), v1::JOB_STATE_SIGNALLED);
}

TEST_F(ExecTest, RanksThatSurviveASignalHearOfTheDead) {
  harness_.Send(launcher_, "shutdown { signal: 15 }");
  Kill(1);
  harness_.Run(1s);
  EXPECT_THAT(job_.Findings(), HasSubstr("(rank-died): rank 1 "));
}

TEST_F(LifecycleTest, HigherGenerationSupersedes) {
  FakeJob old_job(harness_, {});
  FakeJob job(harness_, {.ranks = 2, .generation = 1});
  EXPECT_EQ(old_job.inbox(2).status.code(), StatusCode::kFailedPrecondition);
  old_job.Operate(0, kBarrier);
  EXPECT_EQ(job.Register().set(), 1);
  EXPECT_EQ(harness_.core().Status("").jobs(0).state(), v1::JOB_STATE_SUPERSEDED);
}

TEST_F(LifecycleTest, LatecomerHearsOfTheStopOnlyIfItSharesALaunchId) {
  for (const std::uint64_t launch_id : {7, 0}) {
    FakeJob job(harness_, {.ranks = 2, .launch_id = launch_id, .absent = {1}});
    harness_.SendGarbage(job.stream(0));
    EXPECT_FALSE(harness_.core().has_workers());
    job.Connect(1);
    EXPECT_TRUE(job.inbox(1).welcomed);
    ASSERT_THAT(job.inbox(1).notices, SizeIs(launch_id == 0 ? 0 : 1));
    EXPECT_TRUE(launch_id == 0 || job.inbox(1).notices[0].print());
    job.Send(1, "goodbye {}");
  }
}

TEST_F(LifecycleTest, NameIsFreeOnceItsJobEndsAndFewEndedJobsAreKept) {
  for (std::uint64_t run = 0; run < 3 * kEndedJobsKept; ++run) {
    FakeJob job(harness_, {.ranks = 1, .launch_id = run / 20});
    EXPECT_EQ(job.Register().set(), 1);
    job.Send(0, "goodbye {}");
    EXPECT_TRUE(job.inbox(0).closed && job.inbox(0).status.ok());
    EXPECT_EQ(job.Status().state(), v1::JOB_STATE_FINISHED);
  }
  EXPECT_THAT(harness_.core().Status("").jobs(), SizeIs(kEndedJobsKept));
}

TEST_F(LifecycleTest, MalformedMessageEndsItsStreamAndStopsItsJob) {
  const auto spec = [](const std::string& fields) {
    return "operation { register_set { parameters { backend: BACKEND_CPU specs { name: 'b' " +
           fields + " } } } }";
  };
  const auto report = [](const std::string& fields) {
    return "operation { step { reports { set: 1 plan_version: 1 " + fields + " } } }";
  };
  const std::string integers =
      "parameters { backend: BACKEND_CPU specs { name: 'a' dtype: DATA_TYPE_INT64 } } ";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "no known kind"},
      {"hello {}", "not expected"},
      {"rank_exit {}", "not expected"},
      {"heartbeat { phase: 9 }", "phase 9"},
      {"open_group {}", "already in use"},
      {"open_group { handle: 1 ranks: [0, 2] }", "not a member"},
      {"open_group { handle: 1 ranks: [1, 1] }", "twice"},
      {"open_group { handle: 1 ranks: [1, 3] }", "not below 3"},
      {"release_set { set: 2 }", "not registered"},
      {"peer_transfer { peer: 3 }", "outside"},
      {"peer_transfer { send: true }", "no peer"},
      {"non_finite {}", "names no parameter"},
      {"heartbeat { wait { group: 7 } }", "not been opened"},
      {"heartbeat { wait { transfer { peer: 3 } } }", "outside"},
      {"operation { framework_collective { sends: [1, 2] } }", "2 counts"},
      {"operation {}", "no known kind"},
      {"operation { group: 4 follow {} }", "not been opened"},
      {"operation { collective { kind: COLLECTIVE_KIND_BROADCAST dtype: 3 root: 3 } }", "root 3"},
      {"operation { register_set {} }", "backend"},
      {spec("dtype: 77"), "dtype 77"},
      {spec("dtype: 3 shape { sizes: -1 }"), "negative"},
      {spec("dtype: 3 shape { sizes: [0, 4294967296, 4294967296] }"), "too large"},
      {spec("dtype: 3 shape { sizes: [1, 1] } dim_order: [0, 0]"), "dim_order"},
      {spec("dtype: 3 } specs { name: 'a' dtype: 3"), "not sorted"},
      {spec("dtype: 3 } specs { name: 'b' dtype: 3"), "twice"},
      {"operation { step {} }", "no report"},
      {"operation { step { reports { set: 2 } } }", "not registered"},
      {"batch { messages { batch {} } }", "not expected"},
      {"address_query { rank: 3 }", "rank 3"},
      {report("} reports { set: 1"), "not ascending"},
      {report(R"(used: '\10')"), "longer"},
      {report(R"(frozen: '\1\0')"), "longer"},
      {report("arrival_order: 3"), "not below 3"},
      {report("progress: [1, 2, 3, 4, 5]"), "progress"},
      {report("sparse { parameter: 3 }"), "outside"},
      {report("sparse { sparse_dims: 2 }"), "sparse_dims"},
      {report("sparse { rows: 18446744073709551615 }"), "too many rows"},
      {report(R"(dense: '\1' sparse {})"), "also reported as dense"},
      {report(integers + R"(used: '\1')"), "cannot have a gradient"},
      {report(integers + "sparse {}"), "without gradients"},
  };
  for (const auto& [message, complaint] : cases) {
    SCOPED_TRACE(message);
    Harness harness;
    FakeJob job(harness, {});
    job.Register();
    job.Send(1, message);
    EXPECT_EQ(job.inbox(1).status.code(), StatusCode::kInvalidArgument);
    EXPECT_THAT(std::string(job.inbox(1).status.message()), HasSubstr(complaint));
    EXPECT_EQ(job.Stop(), "protocol-error 1");
  }
}

TEST_F(LifecycleTest, LaunchersMistakeEndsOnlyItsOwnStream) {
  FakeJob job(harness_, {.launcher = true});
  harness_.Send(job.launcher(), "open_group {}");
  EXPECT_EQ(harness_.inbox(job.launcher()).status.code(), StatusCode::kInvalidArgument);
  EXPECT_EQ(job.Register().set(), 1);
}

TEST_F(LifecycleTest, RankThatFinishesIsAFindingOnlyOnceItIsNeeded) {
  FakeJob job(harness_, {.launcher = true});
  job.Register();
  job.StepAll();
  job.Operate(1, "framework_collective {}");
  job.Send(1, "goodbye {}");
  job.Exit(1, "");
  for (const std::uint32_t rank : {0, 2}) job.Operate(rank, "framework_collective {}");
  harness_.Run(100s);
  EXPECT_THAT(job.Printed(), IsEmpty());
  job.Operate(2, job.Step());
  EXPECT_EQ(job.Stop(), "rank-left 1");
  EXPECT_THAT(job.Findings(), AllOf(HasSubstr("finished after 1 step of \"Net\""),
                                    HasSubstr("gradients for step 1"), HasSubstr("join()")));
  EXPECT_TRUE(harness_.inbox(job.launcher()).notices.back().print());
  EXPECT_FALSE(job.inbox(0).notices.back().print());
}

TEST_F(LifecycleTest, RankThatLeftIsMissedInAGroupOpenedLater) {
  FakeJob job(harness_, {});
  job.Send(0, "goodbye { error: 'KeyError: x' }");
  job.Send(2, "open_group { handle: 1 ranks: [0, 2] }");
  job.Operate(2, absl::StrCat("group: 1 ", kBarrier));
  EXPECT_EQ(job.Stop(), "rank-left 0");
  EXPECT_THAT(job.Findings(), HasSubstr("KeyError: x"));
  EXPECT_TRUE(job.inbox(1).notices.at(0).print());
}

TEST_F(LifecycleTest, RankInterruptedWhileWaitingNoLongerTakesPart) {
  FakeJob job(harness_, {});
  job.Operate(0, kBarrier);
  job.Operate(1, kBarrier);
  job.Send(0, "goodbye { error: 'KeyboardInterrupt' }");
  EXPECT_EQ(job.Stop(), "rank-left 0");
}

TEST_F(LifecycleTest, TransportFailureAfterARankFinishedBlamesThatRank) {
  FakeJob job(harness_, {});
  job.Register();
  job.Send(1, "goodbye {}");
  job.Send(0, kTransportFailure);
  job.Send(0, "goodbye { error: 'connection reset' }");
  harness_.Run(300ms);
  EXPECT_EQ(job.Stop(), "rank-left 1");
  EXPECT_THAT(job.Findings(), HasSubstr("gradients"));
}

TEST_F(LifecycleTest, ErrorAndFailingExitStopAJobOnlyIfOthersStillRun) {
  for (const bool all_raise : {true, false}) {
    Harness harness;
    FakeJob job(harness, {.ranks = 2, .launcher = true});
    job.Send(1, "goodbye { error: 'ValueError' }");
    if (all_raise) job.Send(0, "goodbye { error: 'ValueError' }");
    job.Exit(1, "exit_code: 1");
    EXPECT_EQ(job.Stop(), all_raise ? "" : "rank-left 1");
  }
}

TEST_F(LifecycleTest, ExitThatOvertakesTheRanksLastMessagesIsNoFinding) {
  FakeJob job(harness_, {.ranks = 2, .launcher = true});
  job.Operate(0, "framework_collective {}");
  job.Exit(1, "");
  job.Operate(1, "framework_collective {}");
  job.Send(1, "goodbye {}");
  harness_.Run(10s);
  EXPECT_EQ(job.Findings(), "");
}

TEST_F(LifecycleTest, ExitCodeCountsEvenIfAChildHoldsTheStreamOpen) {
  FakeJob job(harness_, {.launcher = true});
  job.Exit(1, "exit_code: 3");
  harness_.Run(500ms);
  EXPECT_EQ(job.Stop(), "rank-died 1");
  EXPECT_THAT(job.Findings(), HasSubstr("exited with code 3"));
}

TEST_F(LifecycleTest, RankThatNeverConnectedIsNotSilentButCanDie) {
  FakeJob job(harness_, {.launcher = true, .absent = {2}});
  harness_.Run(100s);
  EXPECT_EQ(job.Findings(), "");
  job.Exit(2, "signal: 11");
  EXPECT_EQ(job.Stop(), "rank-died 2");
  EXPECT_THAT(job.Findings(), AllOf(HasSubstr("SIGSEGV"), HasSubstr("(node, pid 102)")));
}

TEST_F(LifecycleTest, FirstCauseOutlastsTheFailuresThatFollowIt) {
  FakeJob job(harness_, {.pid_space = "here", .launcher = true});
  harness_.EndProcess(102);
  harness_.Break(job.stream(2));
  job.Operate(0, kBarrier);
  job.Send(1, "goodbye { error: 'connection closed by peer' }");
  job.Exit(0, "signal: 15");
  job.Exit(1, "exit_code: 1");
  harness_.Run(700ms);
  EXPECT_EQ(job.Stop(), "");
  job.Exit(2, "signal: 9");
  EXPECT_EQ(job.Stop(), "rank-died 2");
  EXPECT_THAT(job.Findings(), HasSubstr("SIGKILL"));
  EXPECT_THAT(job.Status().findings(), SizeIs(1));
}

TEST_F(LifecycleTest, RankThatTheLauncherKillsIsNotBlamedForAnothersExit) {
  FakeJob job(harness_, {.launcher = true});
  job.Send(2, "goodbye {}");
  job.Exit(2, "exit_code: 2");
  EXPECT_EQ(job.Stop(), "");
  job.Exit(0, "signal: 15");
  EXPECT_EQ(job.Stop(), "rank-left 2");
}

TEST_F(LifecycleTest, VanishedProcessIsDeadUnlessItsLauncherSaysOtherwiseInTime) {
  for (const std::string launcher : {"none", "mute", "clean"}) {
    Harness harness;
    FakeJob job(harness, {.pid_space = "here", .launcher = launcher != "none"});
    harness.EndProcess(101);
    harness.Break(job.stream(1));
    EXPECT_EQ(job.Stop(), launcher == "none" ? "rank-died 1" : "");
    if (launcher == "clean") job.Exit(1, "");
    harness.Run(1s);
    EXPECT_EQ(job.Stop(), launcher == "clean" ? "" : "rank-died 1");
  }
}

TEST_F(LifecycleTest, BrokenStreamAndTransportFailureAreADeathInEitherOrder) {
  for (const bool break_first : {true, false}) {
    Harness harness;
    FakeJob job(harness, {});
    if (break_first) harness.Break(job.stream(2));
    job.Send(0, kTransportFailure);
    if (!break_first) harness.Break(job.stream(2));
    EXPECT_EQ(job.Stop(), "rank-died 2");
  }
}

TEST_F(LifecycleTest, BrokenStreamAloneIsSilence) {
  FakeJob job(harness_, {});
  harness_.EndProcess(100);  // The same pid, but in another pid space.
  harness_.Break(job.stream(0));
  harness_.Run(4950ms);
  EXPECT_EQ(job.Findings(), "");
  harness_.Run(50ms);
  EXPECT_THAT(job.Findings(), HasSubstr("warning (rank-silent): rank 0"));
  harness_.Run(10min);
  EXPECT_THAT(job.Status().findings(), SizeIs(1));
  EXPECT_EQ(job.Stop(), "");
}

TEST_F(LifecycleTest, RanksThatFallSilentTogetherShareAWarning) {
  FakeJob job(harness_, {});
  harness_.Freeze(job.stream(0));
  harness_.Freeze(job.stream(1));
  harness_.Run(5s);
  EXPECT_THAT(job.Findings(), HasSubstr("ranks 0-1 have sent no heartbeat for 5 s."));
}

TEST_F(LifecycleTest, SharedWarningOverstatesNoRanksSilence) {
  FakeJob job(harness_, {});
  harness_.Freeze(job.stream(0));
  harness_.Run(1s);
  harness_.Freeze(job.stream(1));
  harness_.Run(4s);
  EXPECT_THAT(job.Findings(), AllOf(HasSubstr("ranks 0-1 have sent no heartbeat for up to 5 s."),
                                    HasSubstr("no heartbeat for 4 s")));
}

TEST_F(LifecycleTest, ScatteredRanksAreCountedInTheSummaryAndListedInTheEvidence) {
  FakeJob job(harness_, {.ranks = 20});
  for (int rank = 0; rank < 20; rank += 2) harness_.Freeze(job.stream(rank));
  harness_.Run(5s);
  EXPECT_THAT(job.Findings(),
              AllOf(HasSubstr("ranks 0,2,4,6,8,10,12,14,... (10 in all) have sent no heartbeat"),
                    HasSubstr("  ranks 0,2,4,6,8,10,12,14,16,18: ")));
}

TEST_F(LifecycleTest, FrozenRankStopsTheJobAtAWaitersTimeoutAndLosesItsStream) {
  FakeJob job(harness_, {.ranks = 2, .timeout_ms = 8000});
  harness_.Freeze(job.stream(0));
  job.Operate(1, kBarrier);
  harness_.Run(8s);
  EXPECT_EQ(job.Stop(), "rank-silent 0");
  EXPECT_TRUE(job.inbox(1).notices.back().print());
  job.Send(1, "goodbye { error: 'stopped' }");
  EXPECT_FALSE(harness_.core().has_workers());
}

TEST_F(LifecycleTest, SuspendedCoordinatorBlamesNobody) {
  FakeJob job(harness_, {.timeout_ms = 4000});
  job.Operate(0, kBarrier);
  harness_.Suspend(1h);
  harness_.Run(2s);
  EXPECT_EQ(job.Findings(), "");
}

TEST_F(LifecycleTest, VanishedLauncherAndMuteStreamAreDropped) {
  FakeJob job(harness_, {.ranks = 1, .launcher = true});
  const StreamId mute = harness_.Open();
  harness_.Freeze(job.launcher());
  job.Send(0, "goodbye {}");
  harness_.Run(60s);
  EXPECT_FALSE(harness_.core().has_workers());
  EXPECT_TRUE(harness_.inbox(mute).closed);
}

TEST_F(LifecycleTest, StallNamesTheRankAtTheEndOfTheChainAndEndsAllAnswers) {
  FakeJob job(harness_, {.timeout_ms = 8000});
  job.Operate(0, kBarrier);
  job.Send(1, "open_group { handle: 1 name: 'pair' ranks: [1, 2] }");
  job.Operate(1, "group: 1 framework_collective { description: 'all_reduce' blocking: true }");
  harness_.Run(7950ms);
  EXPECT_EQ(job.Findings(), "");
  harness_.Run(50ms);
  EXPECT_EQ(job.Stop(), "stall 2");
  EXPECT_THAT(job.Findings(), AllOf(HasSubstr("pid 102): alive\n"), HasSubstr("\"pair\"")));
  for (const std::uint32_t rank : {1, 2}) job.Operate(rank, kBarrier);
  EXPECT_THAT(job.inbox(0).answers, IsEmpty());
}

TEST_F(LifecycleTest, GroupsOwnTimeoutReplacesTheRanks) {
  FakeJob job(harness_, {.timeout_ms = 4000});
  job.Send(0, "open_group { handle: 1 ranks: [0, 1] timeout_ms: 9000 }");
  job.Operate(0, absl::StrCat("group: 1 ", kBarrier));
  harness_.Run(8950ms);
  EXPECT_EQ(job.Stop(), "");
  harness_.Run(50ms);
  EXPECT_EQ(job.Stop(), "stall 1");
}

TEST_F(LifecycleTest, TransportFailureWithoutACauseIsAStall) {
  FakeJob job(harness_, {});
  job.Send(1, kTransportFailure);
  harness_.Run(700ms);
  EXPECT_EQ(job.Stop(), "");
  harness_.Run(50ms);
  EXPECT_EQ(job.Stop(), "stall 1");
  EXPECT_THAT(job.Findings(), HasSubstr("connection reset"));
}

}  // namespace
}  // namespace gradsync::server
