// Tests the findings about models that gradsync only watches.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <string>

#include "tests/server/core/harness.h"

namespace gradsync::server {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class WatchedTest : public testing::Test {
 protected:
  WatchedTest() {
    for (const int id : {1, 2}) {
      job_.Send(0, absl::StrCat("watched_model { id: ", id, " name: 'Net' framework: 'FSDP2' ",
                                Parameters(3), " }"));
    }
  }

  void Reduce(std::uint32_t rank, const std::string& contents, int request = 1) {
    job_.Operate(
        rank, absl::StrCat("request: ", request, " framework_collective { signature: 'r' ",
                           contents.empty() ? "" : "contents { gradients: true " + contents + " }",
                           " }"));
  }

  // Rank 2 takes twice as long as the others in `slow_phase`, and has no gradient for "c".
  void Train(const std::string& slow_phase, const std::string& fields,
             const std::string& times = "") {
    for (int step = 0; step < 100; ++step, harness_.Run(kTickInterval)) {
      ++steps_;
      for (std::uint32_t rank = 0; rank < 3; ++rank) {
        job_.Send(rank,
                  absl::StrCat("backward_record { steps: ", steps_, " synchronised: ", steps_, " ",
                               fields, " times { ", slow_phase,
                               rank == 2 ? ": 100000 " : ": 50000 ", times,
                               " } models { model: 1 used: '", rank == 2 ? "\\3" : "\\7", "' } }"));
      }
    }
  }

  // The parameter's value and gradient are 1 on ranks 0 and 1, and the two given numbers on rank 2.
  void Check(const std::string& likeness, int round, std::array<double, 2> odd,
             const std::string& fields = "", const std::string& value_fields = "") {
    for (std::uint32_t rank = 0; rank < 3; ++rank) {
      const std::array<double, 2> own = rank == 2 ? odd : std::array{1.0, 1.0};
      job_.Send(
          rank,
          absl::StrCat("replica_check { likeness: LIKENESS_", likeness, " round: ", round, " ",
                       Parameters(1), " values { projections: 0 norms: ", own[0], " ", value_fields,
                       " } gradients { projections: 0 norms: ", own[1], " } ", fields, " }"));
    }
  }

  Harness harness_;
  FakeJob job_{harness_, {}};
  int steps_ = 0;
};

TEST_F(WatchedTest, RecordsGiveStepsStragglersAndMissingGradients) {
  Train("forward_us", "like_ranks: true");
  EXPECT_THAT(job_.Printed(),
              ElementsAre(AllOf(HasSubstr("rank 2 is 100% slower"), HasSubstr("forward phase"))));
  const v1::JobStatus status = job_.Status();
  EXPECT_EQ(status.summary().steps(), 100);
  ASSERT_EQ(status.sets_size(), 1);
  ASSERT_EQ(status.sets(0).missing_gradients_size(), 1);
  EXPECT_EQ(status.sets(0).missing_gradients(0).parameter(), "c");
  EXPECT_THAT(status.sets(0).missing_gradients(0).ranks(), ElementsAre(2));
}

TEST_F(WatchedTest, RanksThatAreNotAlikeAreCountedButNotCompared) {
  Train("forward_us", "");
  EXPECT_EQ(job_.Findings(), "");
  EXPECT_EQ(job_.Status().summary().steps(), 100);
}

TEST_F(WatchedTest, UnevenLoadsExcuseForwardButNotInput) {
  Train("forward_us", "like_ranks: true", "uneven_load: true");
  EXPECT_THAT(job_.Printed(), IsEmpty());
  Train("input_us", "like_ranks: true", "uneven_load: true");
  EXPECT_THAT(job_.Printed(), ElementsAre(HasSubstr("input phase")));
}

TEST_F(WatchedTest, ContentsAreComparedOnlyWithinOneModel) {
  Reduce(0, "");
  Reduce(1, "model: 1 parameters: 0");
  Reduce(2, "model: 2 parameters: 1");
  EXPECT_EQ(job_.Findings(), "");
  Reduce(0, "", 2);
  Reduce(1, "model: 1 parameters: [0, 1]", 2);
  Reduce(2, "model: 1 parameters: [0, 2, 99]", 2);
  EXPECT_EQ(job_.Stop(), "missing-gradient 2");
  EXPECT_THAT(job_.Status().findings(0).parameters(), ElementsAre("b", "c"));
}

TEST_F(WatchedTest, SameParametersInAnotherOrderAreMixedToo) {
  for (const std::uint32_t rank : {0, 1}) Reduce(rank, "model: 1 parameters: [0, 1]");
  Reduce(2, "model: 1 parameters: [1, 0]");
  EXPECT_THAT(job_.Findings(), HasSubstr("in another order"));
}

TEST_F(WatchedTest, ReplicasMustDifferTwiceRunningAndFrozenOnesOnlyWarn) {
  Check("REPLICAS", 0, {2, 0});
  Check("REPLICAS", 1, {1.00001, 0});
  for (const int round : {2, 4, 8}) Check("REPLICAS", round, {2, 0}, "", R"(frozen: '\1')");
  EXPECT_THAT(job_.Printed(), ElementsAre(AllOf(HasSubstr("warning"), HasSubstr("are frozen"))));
  for (const int round : {16, 32}) Check("REPLICAS", round, {2, 0});
  EXPECT_EQ(job_.Stop(), "replica-drift 2");
}

TEST_F(WatchedTest, UnmanagedParametersWarnOnceIfValuesAndGradientsBothDiffer) {
  for (const int round : {0, 1, 2}) Check("UNMANAGED", round, {1, 2});
  EXPECT_EQ(job_.Findings(), "");
  for (const int round : {4, 8, 16}) Check("UNMANAGED", round, {2, 2}, "may_be_split: true");
  EXPECT_THAT(job_.Printed(),
              ElementsAre(HasSubstr("warning (unaveraged-gradient): the gradients of a ")));
  EXPECT_EQ(job_.Status().findings(0).count(), 1);
}

TEST_F(WatchedTest, ParametersThatMayBeSplitAndBeganApartAreMeantToDiffer) {
  for (const int round : {0, 1, 2}) Check("UNMANAGED", round, {2, 2}, "may_be_split: true");
  EXPECT_EQ(job_.Findings(), "");
}

TEST_F(WatchedTest, ChecksOfDifferentMomentsAreNotCompared) {
  for (const std::uint32_t rank : {0, 1, 2}) {
    const std::string own = absl::StrCat("{ projections: 0 norms: ", rank + 1, " }");
    job_.Send(rank, absl::StrCat("replica_check { likeness: LIKENESS_UNSYNCED moment: ", rank / 2,
                                 " ", Parameters(1), " values ", own, " gradients ", own, " }"));
  }
  EXPECT_EQ(job_.Findings(), "");
}

TEST_F(WatchedTest, OneUnsyncedUpdateStopsTheJobHoweverLittleItMovedTheWeights) {
  Check("UNSYNCED", 0, {1, 2});
  Check("UNSYNCED", 1, {1.00001, 1});
  EXPECT_EQ(job_.Findings(), "");
  Check("UNSYNCED", 2, {1.00001, 2});
  EXPECT_EQ(job_.Stop(), "unaveraged-gradient");
}

TEST_F(WatchedTest, BatchesMustBeTheSameOnEveryMemberAtTheSameTime) {
  const auto send = [&](std::uint32_t rank, int first, int digest) {
    job_.Send(rank,
              absl::StrCat("batch_digest { count: 8 first: ", first, " digest: ", digest, " }"));
  };
  for (const std::uint32_t rank : {0, 1, 1}) send(rank, 0, 5);
  send(2, 0, 6);
  send(2, 32, 5);
  EXPECT_EQ(job_.Findings(), "");
  for (const int first : {1024, 2048}) {
    for (const std::uint32_t rank : {0, 1, 2}) send(rank, first, 7);
  }
  EXPECT_THAT(job_.Printed(), ElementsAre(HasSubstr("all ranks train on the same batches")));
}

TEST_F(WatchedTest, FingerprintOfTheWrongLengthIsRefused) {
  job_.Send(
      1, "replica_check { likeness: LIKENESS_REPLICAS " + Parameters(2) + " values { norms: 1 } }");
  EXPECT_EQ(job_.Stop(), "protocol-error 1");
}

}  // namespace
}  // namespace gradsync::server
