#include "client/vote/voter.h"

#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <string>
#include <vector>

#include "tests/client/vote/random_vote.h"

namespace gradsync::internal {
namespace {

using ::testing::HasSubstr;

template <typename Message>
Message FromText(const std::string& text) {
  Message message;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message)) << text;
  return message;
}

TEST(TreeTest, SubtreesAreRangesAndDepthAndChildrenAreLogarithmic) {
  for (const std::uint32_t size : {1, 2, 8, 9, 64, 65, 1000, 100'000}) {
    std::uint32_t next = 0;
    std::size_t most_children = 0;
    int depth = 0;
    const auto visit = [&](const auto& self, std::uint32_t member, int level) -> void {
      ASSERT_EQ(member, next++);
      depth = std::max(depth, level);
      const std::vector<std::uint32_t> children = ChildrenOf(member, size);
      most_children = std::max(most_children, children.size());
      for (const std::uint32_t child : children) {
        ASSERT_EQ(ParentOf(child), member);
        self(self, child, level + 1);
      }
    };
    visit(visit, 0, 0);
    EXPECT_EQ(next, size);
    EXPECT_LE(depth, 6);
    EXPECT_LE(most_children, 38);
  }
}

TEST(TreeTest, HopsLeadAlongTheTreeToTheTarget) {
  for (std::uint32_t from = 0; from < 130; ++from) {
    for (std::uint32_t target = 0; target < 130; ++target) {
      int hops = 0;
      for (std::uint32_t at = from; at != target; ++hops) {
        const std::uint32_t next = NextHop(at, target);
        ASSERT_EQ(ParentOf(std::max(at, next)), std::min(at, next));
        ASSERT_LT(hops, 6);
        at = next;
      }
    }
  }
}

class RandomVoteTest : public testing::TestWithParam<std::uint32_t> {};

TEST_P(RandomVoteTest, NoMemberIsWrongOrStuck) {
  int deaths = 0;
  int obstacles = 0;
  for (std::uint32_t seed = GetParam() * 300; seed < (GetParam() + 1) * 300; ++seed) {
    RandomVote vote(seed);
    ASSERT_EQ(vote.Run(), "") << "seed " << seed;
    deaths += vote.had_death() ? 1 : 0;
    obstacles += vote.had_obstacle() ? 1 : 0;
  }
  EXPECT_GT(deaths, 30);
  EXPECT_GT(obstacles, 30);
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomVoteTest, testing::Range(0U, 2U));

TEST(VoterTest, SizeSumsRefuseExactlyTheAllToAllsThatDoNotFit) {
  for (std::uint32_t seed = 0; seed < 200; ++seed) {
    Dice dice(seed);
    const int size = 2 + static_cast<int>(dice.Below(10));
    std::vector<v1::Operation> calls(size);
    for (int from = 0; from < size; ++from) {
      for (int to = 0; to < size; ++to) {
        const std::uint64_t count = seed % 3 == 0 ? 4 : dice.Below(3);
        calls[from].mutable_framework_collective()->add_sends(count);
        calls[to].mutable_framework_collective()->add_receives(count);
      }
    }
    // Swapping two counts keeps every member's total, and so is the hardest fault to see.
    const bool is_wrong = dice.Percent(50);
    auto& sends = *calls[dice.Below(size)].mutable_framework_collective()->mutable_sends();
    if (is_wrong) sends[0] == sends[1] ? void(++sends[1]) : sends.SwapElements(0, 1);

    VotingGroup group(size);
    for (int member = 0; member < size; ++member) {
      v1::FrameworkCollective& call = *calls[member].mutable_framework_collective();
      for (auto* counts : {call.mutable_sends(), call.mutable_receives()}) {
        if (std::ranges::count(*counts, counts->Get(0)) == size) counts->Truncate(1);
      }
      group.Cast(member, calls[member]);
    }
    group.DeliverAll();
    EXPECT_EQ(group.voter(size - 1).refusal() != nullptr, is_wrong) << "seed " << seed;
  }
}

TEST(VoterTest, ExchangeDoesNotRepeatTheValueOfConsecutiveMembers) {
  VotingGroup group(100);
  for (std::uint32_t member = 0; member < 100; ++member) {
    v1::Operation operation;
    operation.mutable_exchange()->set_value(member == 9 ? "odd" : "usual");
    group.Cast(member, operation);
  }
  group.DeliverAll();
  EXPECT_EQ(group.decided(99).at(0).answer.exchanged().ShortDebugString(),
            R"(runs { value: "usual" members: 9 } runs { value: "odd" members: 1 } )"
            R"(runs { value: "usual" members: 90 })");
}

constexpr const char* kRegistration =
    "register_set { parameters { backend: BACKEND_CPU specs { name: 'a' dtype: 3 } } }";

TEST(VoterTest, StepThatAllSkipLeavesThePlan) {
  VotingGroup group(1);
  group.Cast(0, FromText<v1::Operation>(kRegistration));
  group.Cast(0, FromText<v1::Operation>(R"(step { reports { set: 1 skipped: true used: '\1' } })"));
  const v1::SetVerdict& verdict = group.decided(0).at(1).answer.verdict().sets(0);
  EXPECT_FALSE(verdict.has_next_plan());
  EXPECT_TRUE(verdict.wants_arrival_order());
}

TEST(VoterTest, AnswerThatIsOutOfRangeIsNeverHandedOn) {
  for (const std::string fields :
       {"set: 2 divisor: 1", "set: 1", "set: 1 divisor: 1 buckets: 1",
        R"(set: 1 divisor: 1 used: '\2')", "set: 1 divisor: 1 buffer_root: 2",
        "set: 1 divisor: 1 sparse { parameter: 1 rows: [0, 0] }",
        "set: 1 divisor: 1 sparse { rows: 0 }", "set: 1 divisor: 1 redeclared {}",
        "set: 1 divisor: 1 next_plan { buckets { parameters: 7 launch: 1 } }"}) {
    VotingGroup group(2);
    for (const std::uint32_t member : {0, 1})
      group.Cast(member, FromText<v1::Operation>(kRegistration));
    group.DeliverAll();
    group.Cast(1, FromText<v1::Operation>("step { reports { set: 1 } }"));
    group.in_flight().push_back(
        {0, 1, FromText<v1::Vote>("sequence: 1 answer { verdict { sets { " + fields + " } } }")});
    group.DeliverAll();
    EXPECT_EQ(group.decided(1).size(), 1) << fields;
    ASSERT_NE(group.voter(1).refusal(), nullptr) << fields;
    EXPECT_THAT(group.voter(1).refusal()->detail(), HasSubstr("malformed"));
  }
}

}  // namespace
}  // namespace gradsync::internal
