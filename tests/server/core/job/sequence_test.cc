// Tests how the operations of a group's members are answered by the vote and followed by the core.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <string>

#include "server/ctl/status_text.h"
#include "tests/server/core/harness.h"

namespace gradsync::server {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

constexpr const char* kUseAll = R"(used: '\7' dense: '\7' arrival_order: [2, 1, 0])";

class SequenceTest : public testing::Test {
 protected:
  Harness harness_;
  FakeJob job_{harness_, {}};
};

TEST_F(SequenceTest, RegistrationGivesTheFirstMembersLayoutAndDefersEverything) {
  for (const std::uint32_t rank : {2, 1, 0}) {
    EXPECT_THAT(job_.inbox(2).answers, IsEmpty());
    job_.Operate(rank,
                 absl::StrCat("register_set { parameters { backend: BACKEND_CPU specs { name: 'w' "
                              "dtype: DATA_TYPE_FLOAT32 shape { sizes: [2, 3] } ",
                              rank == 0 ? "dim_order: [1, 0]" : "", " } } }"));
  }
  const v1::Answer answer = job_.Take(2);
  EXPECT_THAT(answer.registered().parameters().specs(0).dim_order(), ElementsAre(1, 0));
  EXPECT_EQ(answer.registered().plan().ShortDebugString(),
            "version: 1 buckets { parameters: 0 launch: LAUNCH_DEFERRED }");
}

TEST_F(SequenceTest, ModelMismatchNamesOnlyWhatDiffers) {
  for (const std::uint32_t rank : {0, 1, 2}) {
    job_.Operate(rank,
                 absl::StrCat("register_set { parameters { backend: BACKEND_CPU specs { name: "
                              "'head' dtype: DATA_TYPE_FLOAT32 shape { sizes: [",
                              rank == 0 ? 5 : 7,
                              ", 8] } } specs { name: 'trunk' dtype: DATA_TYPE_FLOAT32 } } }"));
  }
  EXPECT_EQ(job_.Stop(), "model-mismatch 0");
  EXPECT_THAT(job_.Findings(),
              AllOf(HasSubstr("head: float32 [7, 8]"), HasSubstr("head: float32 [5, 8]"),
                    HasSubstr("rank 0 (node, pid 100)"), Not(HasSubstr("trunk"))));
}

TEST_F(SequenceTest, MismatchWaitsOnlyBrieflyForTheLastMember) {
  job_.Operate(0, "register_set {" + Parameters(1) + "}");
  job_.Operate(1, "register_set {" + Parameters(20) + "}");
  harness_.Run(450ms);
  EXPECT_EQ(job_.Stop(), "");
  harness_.Run(50ms);
  EXPECT_EQ(job_.Stop(), "model-mismatch 1");
  EXPECT_THAT(job_.Findings(),
              AllOf(HasSubstr("b: absent"), HasSubstr("11 more differing tensors")));
}

TEST_F(SequenceTest, RedeclarationRestartsThePlanAndKeepsTheMissingGradients) {
  job_.Register();
  EXPECT_EQ(job_.StepAll(R"(used: '\3' dense: '\3')").next_plan().version(), 2);
  const v1::SetVerdict verdict = job_.StepAll(Parameters(4) + R"( used: '\17' dense: '\17')");
  EXPECT_EQ(verdict.step(), 1);
  EXPECT_EQ(verdict.redeclared().set(), 1);
  EXPECT_EQ(verdict.redeclared().plan().version(), 3);
  EXPECT_EQ(verdict.redeclared().plan().buckets(0).launch(), v1::LAUNCH_DEFERRED);
  EXPECT_THAT(verdict.buckets(), ElementsAre(0));
  EXPECT_EQ(verdict.next_plan().version(), 4);
  EXPECT_EQ(job_.Status().sets(0).missing_gradients(0).ShortDebugString(),
            R"(parameter: "c" steps: 1 steps_unused: 1 ranks: 0 ranks: 1 ranks: 2)");
}

TEST_F(SequenceTest, NewBuffersKeepThePlanAndBecomeTheAgreedOnes) {
  const std::string buffers = " buffers { specs { name: 'mean' dtype: DATA_TYPE_INT64 } }";
  job_.Register();
  job_.StepAll(kUseAll);
  const v1::SetVerdict verdict = job_.StepAll(kUseAll + buffers);
  EXPECT_FALSE(verdict.has_redeclared() || verdict.has_next_plan());
  for (const std::uint32_t rank : {0, 1}) job_.Operate(rank, job_.Step());
  job_.Operate(2, job_.Step("buffers {}"));
  EXPECT_EQ(job_.Stop(), "model-mismatch 2");
}

TEST_F(SequenceTest, ChangeWhileAMemberFollowsIsAMismatch) {
  job_.Register();
  for (const std::uint32_t rank : {0, 1}) job_.Operate(rank, job_.Step(Parameters(4)));
  job_.Operate(2, "follow {}");
  EXPECT_EQ(job_.Stop(), "model-mismatch 2");
  EXPECT_THAT(job_.Findings(), HasSubstr("outside join()"));
}

TEST_F(SequenceTest, BackwardsMustReachTheSameSets) {
  job_.Register();
  job_.Register();
  for (const std::uint32_t rank : {0, 2}) job_.Operate(rank, job_.Step());
  job_.Operate(1, "step {" + job_.Report() + job_.Report("", 2) + "}");
  EXPECT_EQ(job_.Stop(), "operation-mismatch 1");
}

TEST_F(SequenceTest, BypassedUpdatesMakeVerdictsAskForFingerprintsLessAndLessOften) {
  job_.Register();
  EXPECT_FALSE(job_.StepAll().wants_fingerprint());
  std::vector<int> asked;
  for (int update = 1; update <= 9; ++update) {
    for (const std::uint32_t rank : {0, 2}) job_.Operate(rank, job_.Step());
    job_.Operate(1, job_.Step("applied_bypassed: true"));
    if (FakeJob::OnlySet(job_.TakeAll()).wants_fingerprint()) asked.push_back(update);
  }
  EXPECT_THAT(asked, ElementsAre(1, 2, 4, 8));
}

TEST_F(SequenceTest, GroupsThatAllMembersHaveClosedCountTowardsNoLimit) {
  for (std::size_t handle = 1; handle <= 3; ++handle) {
    for (const std::uint32_t rank : {0, 1}) {
      job_.Send(rank,
                absl::StrCat("open_group { handle: 1 ranks: [0, 1] instance: ", handle, " }"));
      job_.Operate(rank, absl::StrCat("group: 1 ", kBarrier));
    }
    for (const std::uint32_t rank : {0, 1}) {
      EXPECT_TRUE(job_.Take(rank).has_matched());
      job_.Send(rank, "close_group { group: 1 }");
    }
  }
  EXPECT_EQ(job_.Stop(), "");
}

TEST_F(SequenceTest, UnevenLeavesThePlanAndTheStepNumber) {
  job_.Register();
  job_.Operate(1, "follow { refuse_uneven: true }");
  for (const std::uint32_t rank : {0, 2}) job_.Operate(rank, job_.Step(kUseAll));
  EXPECT_EQ(job_.TakeAll().uneven().ShortDebugString(), "joined_members: 1 sets: 1");
  EXPECT_EQ(job_.StepAll().step(), 0);
}

std::string Averaged(const std::string& how) {
  std::string parameters = Parameters(3);
  return parameters.insert(parameters.size() - 1, "averaging { " + how + " } ");
}

TEST_F(SequenceTest, HookedSetKeepsItsPlanAndIsToldWhatWasLate) {
  job_.Register(Averaged("hook: 'compress'"));
  for (int step = 0; step < 5; ++step) {
    const v1::SetVerdict verdict = job_.StepAll(kUseAll);
    EXPECT_THAT(verdict.buckets(), IsEmpty());
    EXPECT_FALSE(verdict.has_next_plan());
  }
  for (const std::uint32_t rank : {0, 1, 2}) {
    job_.Operate(rank, job_.Step(rank == 1 ? R"(used: '\3' late: '\6')" : R"(used: '\1')"));
  }
  EXPECT_EQ(FakeJob::OnlySet(job_.TakeAll()).late(), "\2");
}

TEST_F(SequenceTest, SetOnOneHostsSharedMemoryKeepsItsPlanAndStatusSaysSo) {
  job_.Register();
  const std::string direct = absl::StrCat(kUseAll, " route { shared_memory: true }");
  for (int step = 0; step < 3; ++step) EXPECT_THAT(job_.StepAll(direct).buckets(), ElementsAre(0));
  EXPECT_THAT(RenderStatus(harness_.core().Status("")), HasSubstr("over shared memory\n"));
  const std::string refused = absl::StrCat(kUseAll, " route { gloo: true obstacle: 'no room' }");
  EXPECT_TRUE(job_.StepAll(refused).has_next_plan());
  EXPECT_THAT(RenderStatus(harness_.core().Status("")),
              HasSubstr("over Gloo (no shared memory: no room)"));
}

TEST_F(SequenceTest, MembersMustAverageAlike) {
  for (const std::uint32_t rank : {0, 1, 2}) {
    job_.Operate(rank, "register_set {" + Averaged(rank == 2 ? "in_place: true" : "") + "}");
  }
  EXPECT_EQ(job_.Stop(), "model-mismatch 2");
  EXPECT_THAT(job_.Findings(), HasSubstr("with gradient_as_bucket_view"));
}

TEST_F(SequenceTest, LateGradientInPlaceStopsTheJobOnlyIfItIsUsed) {
  job_.Register(Averaged("in_place: true"));
  job_.StepAll(kUseAll);
  job_.StepAll(R"(used: '\1' dense: '\1' late: '\2')");
  for (const std::uint32_t rank : {0, 1, 2}) {
    job_.Operate(rank, job_.Step(absl::StrCat(kUseAll, rank == 1 ? R"( late: '\4')" : "")));
  }
  EXPECT_EQ(job_.Stop(), "late-gradient 1");
  EXPECT_THAT(job_.Status().findings().rbegin()->parameters(), ElementsAre("c"));
}

TEST_F(SequenceTest, WithheldGradientInPlaceIsSentAgainAndOneMemberKeepsTheFirstSum) {
  job_.Register(Averaged("in_place: true"));
  job_.StepAll(kUseAll);
  job_.Operate(0, job_.Step(absl::StrCat(kUseAll, R"( late: '\6' withheld: '\6')")));
  job_.Operate(1, job_.Step(absl::StrCat(kUseAll, R"( late: '\4' withheld: '\4')")));
  job_.Operate(2, job_.Step(kUseAll));
  const v1::SetVerdict verdict = FakeJob::OnlySet(job_.TakeAll());
  EXPECT_FALSE(verdict.buckets().empty());
  EXPECT_THAT(verdict.keepers(),
              testing::UnorderedElementsAre(testing::Pair(1, 1), testing::Pair(2, 2)));
  EXPECT_FALSE(verdict.has_next_plan());
}

TEST_F(SequenceTest, VerdictHasTheLatestProgressOfAnyMember) {
  job_.Register();
  job_.Operate(0, job_.Step("progress: [1, 5]"));
  job_.Operate(1, job_.Step("progress: [3, 4]"));
  job_.Operate(2, job_.Step("progress: [9, 9] skipped: true"));
  EXPECT_THAT(FakeJob::OnlySet(job_.TakeAll()).progress(), ElementsAre(3, 5));
}

TEST_F(SequenceTest, MembersThatLaunchedInDifferentOrdersAreStopped) {
  job_.Register();
  for (const std::uint32_t rank : {0, 1, 2}) {
    job_.Operate(rank, absl::StrCat("step { reports { set: 1 plan_version: 1 } launch_order: ",
                                    rank == 1 ? "[2, 1]" : "[1, 2]", " }"));
  }
  EXPECT_EQ(job_.Stop(), "operation-mismatch 1");
  EXPECT_THAT(job_.Findings(), HasSubstr("sent buckets of the sets [2, 1]"));
}

TEST_F(SequenceTest, SkippingMembersMayLeaveTheDivisorButNeverEmptyIt) {
  job_.Register();
  job_.Operate(0, job_.Step("skipped: true leave_divisor: true"));
  job_.Operate(1, job_.Step("skipped: true"));
  job_.Operate(2, job_.Step("leave_divisor: true"));
  EXPECT_EQ(FakeJob::OnlySet(job_.TakeAll()).divisor(), 2);
  EXPECT_EQ(job_.StepAll("skipped: true leave_divisor: true").divisor(), 1);
}

TEST_F(SequenceTest, LastJoinerIsTheHighestOfThoseThatFollowedLeast) {
  for (const std::uint32_t rank : {0, 1}) job_.Operate(rank, "follow {}");
  job_.Operate(2, "follow { steps_followed: 3 }");
  EXPECT_EQ(job_.TakeAll().all_joined().last_member(), 1);
}

TEST_F(SequenceTest, AnswersListMembersInTheGroupsOrder) {
  for (const std::uint32_t rank : {0, 2}) {
    job_.Send(rank, "open_group { handle: 1 ranks: [2, 0] }");
    job_.Operate(rank, absl::StrCat("group: 1 exchange { value: '", rank, "' }"));
    job_.Operate(rank, absl::StrCat("group: 1 collective { kind: COLLECTIVE_KIND_GATHER dtype: "
                                    "DATA_TYPE_BOOL shape { sizes: ",
                                    rank, " } }"));
  }
  EXPECT_EQ(job_.Take(0).exchanged().ShortDebugString(),
            R"(runs { value: "2" members: 1 } runs { value: "0" members: 1 })");
  EXPECT_EQ(job_.Take(0).matched().ShortDebugString(), "shapes { sizes: 2 } shapes { sizes: 0 }");
}

TEST_F(SequenceTest, FrameworkCollectivesQueueUpAndMatchWhateverTheirCallSites) {
  for (const std::uint32_t rank : {0, 1, 2}) {
    for (int i = 0; i < 50; ++i) {
      job_.Operate(rank, absl::StrCat("framework_collective { call_site: '", rank, "' }"));
    }
    job_.Operate(rank, kBarrier);
  }
  EXPECT_TRUE(job_.TakeAll().has_matched());
  EXPECT_THAT(job_.inbox(0).answers, IsEmpty());
}

TEST(CollectiveTest, OnlyTheArgumentsThatMatterMustAgree) {
  const auto stop = [](const std::string& usual, const std::string& odd) {
    Harness harness;
    FakeJob job(harness, {});
    job.Register();
    for (const std::uint32_t rank : {0, 1, 2}) job.Operate(rank, rank == 1 ? odd : usual);
    EXPECT_EQ(job.inbox(0).answers.empty(), !job.Stop().empty()) << "the vote disagrees";
    return job.Stop();
  };
  const std::string reduce = "collective { kind: COLLECTIVE_KIND_ALL_REDUCE dtype: DATA_TYPE_INT8 ";
  const std::string sum = reduce + "reduction: 'sum' ";
  const std::string broadcast =
      "collective { kind: COLLECTIVE_KIND_BROADCAST dtype: DATA_TYPE_INT8 ";
  EXPECT_EQ(stop(sum + "shape { sizes: [2, 3] } }", sum + "shape { sizes: 6 } }"), "");
  for (const auto& [usual, odd] : std::vector<std::pair<std::string, std::string>>{
           {sum + "}", sum + "shape { sizes: 6 } }"},
           {sum + "}", reduce + "reduction: 'max' }"},
           {sum + "}", sum + "backend: BACKEND_NCCL }"},
           {broadcast + "}", broadcast + "root: 1 }"},
           {kBarrier, "follow {}"},
           {kBarrier, "exchange {}"},
           {"step { reports { set: 1 plan_version: 1 } }", "framework_collective {}"}}) {
    EXPECT_EQ(stop(usual, odd), "operation-mismatch 1") << usual << " against " << odd;
  }
}

TEST_F(SequenceTest, StatusNamesMissingGradientsAndKeepsFewReleasedSets) {
  job_.Register(Parameters(4));
  for (int step = 0; step < 2; ++step) {
    job_.Operate(0, job_.Step(R"(used: '\3' frozen: '\10')"));
    job_.Operate(1, job_.Step(step == 0 ? R"(used: '\1' frozen: '\10')" : "skipped: true"));
    job_.Operate(2, "follow {}");
    job_.TakeAll();
  }
  EXPECT_THAT(RenderStatus(harness_.core().Status("")),
              HasSubstr("    2 parameters had no gradient:\n"
                        "      on ranks 0-1, in 2 of 2 steps (never used by any rank)\n"
                        "        c\n"
                        "      on rank 1, in 1 of 2 steps (another rank always had one); "
                        "16 bytes sent as zeros\n"
                        "        b\n"));
  for (int i = 0; i < 30; ++i) {
    const std::string release = absl::StrCat("release_set { set: ", job_.Register().set(), " }");
    for (const std::uint32_t rank : {0, 1, 2}) job_.Send(rank, release);
  }
  EXPECT_EQ(job_.Status().sets_size(), 9);
}

}  // namespace
}  // namespace gradsync::server
