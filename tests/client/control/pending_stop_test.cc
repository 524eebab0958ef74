#include "client/control/pending_stop.h"

#include <gtest/gtest.h>

#include <chrono>

namespace gradsync::internal {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

v1::Finding StopOf(v1::FindingKind kind, const char* summary) {
  v1::Finding finding;
  finding.set_kind(kind);
  finding.set_summary(summary);
  finding.add_evidence();
  return finding;
}

std::string SummaryOf(const PendingStop::Due& due) { return due.stop ? due.stop->summary() : ""; }

TEST(PendingStopTest, SuspicionGivesWayToTheCoordinatorsFinding) {
  PendingStop stop;
  stop.Suspect(StopOf(v1::FINDING_KIND_OPERATION_MISMATCH, "own"));
  EXPECT_EQ(SummaryOf(stop.Check(4900ms, false)), "");
  stop.Confirm(StopOf(v1::FINDING_KIND_OPERATION_MISMATCH, "better"));
  EXPECT_EQ(SummaryOf(stop.Check(0ms, false)), "better");
}

TEST(PendingStopTest, SuspicionTakesEffectWhenTheCoordinatorIsAwayOrMute) {
  for (const bool is_away : {true, false}) {
    PendingStop stop;
    stop.Suspect(StopOf(v1::FINDING_KIND_OPERATION_MISMATCH, "own"));
    const PendingStop::Due due = stop.Check(is_away ? 0s : 5s, is_away);
    EXPECT_EQ(SummaryOf(due), "own");
    EXPECT_EQ(due.messages.at(0).stop().summary(), "own");
  }
}

TEST(PendingStopTest, DeathIsReportedOnceAndOnlyAfterALauncherCouldHave) {
  PendingStop stop;
  stop.Suspect(StopOf(v1::FINDING_KIND_RANK_DIED, "own"));
  EXPECT_TRUE(stop.Check(900ms, false).messages.empty());
  EXPECT_TRUE(stop.Check(100ms, false).messages.at(0).has_transport_failure());
  EXPECT_TRUE(stop.Check(100ms, false).messages.empty());
}

TEST(PendingStopTest, StopOfARunningJobWaitsForTheVoteButNotForLong) {
  for (const bool vote_comes : {true, false}) {
    PendingStop stop;
    stop.Confirm(StopOf(v1::FINDING_KIND_ABORTED, "operator"));
    stop.HearFromPeer(StopOf(v1::FINDING_KIND_ABORTED, "operator"));
    EXPECT_EQ(SummaryOf(stop.Check(400ms, false)), "");
    if (vote_comes) stop.Suspect(StopOf(v1::FINDING_KIND_ABORTED, "refused"));
    EXPECT_EQ(SummaryOf(stop.Check(vote_comes ? 0ms : 100ms, false)), "operator");
  }
}

}  // namespace
}  // namespace gradsync::internal
