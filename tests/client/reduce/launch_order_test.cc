#include "client/reduce/launch_order.h"

#include <algorithm>
#include <deque>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/client/reduce/models.h"

namespace gradsync::internal {
namespace {

using Log = std::vector<std::string>;
using testing::ElementsAre;

constexpr std::uint32_t kSets = 3;
constexpr std::uint32_t kBuckets = 3;

// A test double of a parameter set with one parameter in each bucket. It logs its launches, such as
// "2.0" for the first bucket of set 2.
class SetDouble final : public OrderedSet {
 public:
  SetDouble(std::uint32_t id, Log& log) : id_(id), log_(log) {
    v1::Plan plan;
    for (std::uint32_t index = 0; index < kBuckets; ++index) {
      AddBucket(plan, v1::LAUNCH_EAGER, {index});
    }
    buckets = BucketQueue(plan, kBuckets);
  }

  [[nodiscard]] const BucketQueue& queue() const override { return buckets; }
  [[nodiscard]] bool needs_order() const override { return true; }
  absl::StatusOr<bool> CanBeScheduled() override { return true; }
  [[nodiscard]] bool is_next_ready() const override { return buckets.next_is_ready(); }
  absl::Status LaunchNext() override {
    log_.push_back(absl::StrCat(id_, ".", buckets.launched()));
    buckets.CountLaunch();
    return absl::OkStatus();
  }
  absl::StatusOr<bool> IsBusy() override { return false; }
  absl::Status AwaitIdle() override { return absl::OkStatus(); }

  BucketQueue buckets;

 private:
  std::uint32_t id_;
  Log& log_;
};

// Something that happens in a backward: a gradient arrives, or the script makes a call.
struct Event {
  static constexpr std::uint32_t kCollective = 100;
  static constexpr std::uint32_t kSend = 101;

  std::uint32_t set;
  std::uint32_t parameter = 0;
};
using Events = std::vector<Event>;
constexpr Event kCall{Event::kCollective};

class OrderedMember {
 public:
  OrderedMember() {
    for (std::uint32_t id = 0; id < kSets; ++id) {
      order.Add(id, sets.emplace_back(std::make_shared<SetDouble>(id, log)));
    }
  }

  void Backward(const Indices& expected, const Events& events) {
    order.BeginBackward(expected);
    for (const auto& [set, parameter] : events) {
      if (set < kSets) {
        order.Reach(set);
        sets[set]->buckets.Arrive(parameter, order.CountGradient());
        EXPECT_TRUE(order.LaunchReady().ok());
      } else {
        Call(set == Event::kSend);
      }
    }
    launched_in_backward = log.size();
  }

  void Call(bool is_send = false) {
    EXPECT_TRUE(order.LaunchDue().ok());
    is_send ? order.NoteSendOrReceive() : order.CountCollective();
    log.emplace_back("call");
  }

  v1::Step Report(const Indices& stepping) {
    EXPECT_TRUE(order.LaunchRest(stepping).ok());
    v1::Step step;
    for (const std::uint32_t id : stepping) step.add_reports()->set_set(id);
    order.Report(step);
    return step;
  }

  void Apply(const v1::Answer& answer) {
    order.EndStep(answer);
    for (const v1::SetVerdict& verdict : answer.verdict().sets()) {
      SetDouble& set = *sets[verdict.set()];
      while (set.buckets.has_next()) EXPECT_TRUE(set.LaunchNext().ok());
      set.buckets.EndStep();
      set.buckets.ForgetArrivals();
    }
  }

  LaunchOrder order;
  Log log;
  std::size_t launched_in_backward = 0;
  std::vector<std::shared_ptr<SetDouble>> sets;
};

class LaunchOrderTest : public testing::Test {
 protected:
  // Takes a step in which member i sees `events[i]`, and checks that all members launch alike.
  // Returns what the first member launched before its backward ended.
  Log Step(const Indices& stepping, const std::vector<Events>& events, Indices expected = {}) {
    expected.insert(expected.end(), stepping.begin(), stepping.end());
    for (std::size_t i = 0; i < members_.size(); ++i) {
      members_[i].Backward(expected, events[i % events.size()]);
    }
    return Finish(stepping);
  }

  Log Finish(const Indices& stepping) {
    v1::Answer answer;
    for (const std::uint32_t id : stepping) answer.mutable_verdict()->add_sets()->set_set(id);
    for (OrderedMember& member : members_) {
      const v1::Step step = member.Report(stepping);
      for (int i = 0; i < step.reports_size(); ++i) {
        auto& highest = *answer.mutable_verdict()->mutable_sets(i)->mutable_progress();
        highest.Resize(step.reports(i).progress_size(), 0);
        for (int at = 0; at < highest.size(); ++at) {
          highest[at] = std::max(highest[at], step.reports(i).progress(at));
        }
      }
    }
    for (OrderedMember& member : members_) member.Apply(answer);
    Log first = members_[0].log;
    for (OrderedMember& member : members_) EXPECT_EQ(std::exchange(member.log, {}), first);
    first.resize(members_[0].launched_in_backward);
    return first;
  }

  std::deque<OrderedMember> members_ = std::deque<OrderedMember>(3);
};

TEST_F(LaunchOrderTest, BucketsLeaveBetweenTheCollectivesThatTheSlowestMemberNeeds) {
  const Events early = {{0, 0}, {0, 1}, kCall, {0, 2}, kCall};
  const Events late = {{0, 0}, kCall, {0, 1}, kCall, {0, 2}};
  // The first collective is unexpected, so every bucket goes before it.
  EXPECT_THAT(Step({0}, {early, late}), ElementsAre("0.0", "0.1", "0.2", "call", "call"));
  EXPECT_THAT(Step({0}, {early, late}), ElementsAre("0.0", "call", "0.1", "call"));
}

TEST_F(LaunchOrderTest, SeveralSetsShareOneOrderInWhichTheyBecomeReady) {
  const Events events = {{1, 0}, {0, 0}, {1, 1}, {1, 2}, {0, 1}, {0, 2}};
  Step({0, 1}, {events});
  EXPECT_THAT(Step({0, 1}, {events}), ElementsAre("1.0", "0.0", "1.1", "1.2", "0.1", "0.2"));
}

TEST_F(LaunchOrderTest, AlternatingKindsOfStepEachOverlapAndSendNothingElse) {
  const Events critic = {{1, 0}, kCall, {1, 1}, kCall, {1, 2}};
  const Events both = {{1, 0}, {1, 1}, {1, 2}, kCall, {0, 0}, {0, 1}, {0, 2}};
  for (int round = 0; round < 3; ++round) {
    Step({1}, {critic}, /*expected=*/{0});
    Step({0, 1}, {both});
  }
  EXPECT_THAT(Step({1}, {critic}, {0}), ElementsAre("1.0", "call", "1.1", "call", "1.2"));
  EXPECT_THAT(Step({0, 1}, {both}), ElementsAre("1.0", "1.1", "1.2", "call", "0.0", "0.1", "0.2"));
}

TEST_F(LaunchOrderTest, ASingleModelThatIsPickedAtRandomStillOverlaps) {
  std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int step = 0; step < 60; ++step) {
    const std::uint32_t id = random() % kSets;
    const Log early = Step({id}, {{{id, 0}, {id, 1}, {id, 2}}});
    EXPECT_TRUE(step < 30 || early.size() == kBuckets) << step;
  }
}

TEST_F(LaunchOrderTest, OnlyBucketsThatAreReadyBeforeASendOverlap) {
  const Events events = {{0, 0}, {Event::kSend}, {0, 1}, {0, 2}};
  Step({0}, {events});
  EXPECT_THAT(Step({0}, {events}), ElementsAre("0.0", "call"));
}

TEST_F(LaunchOrderTest, ACallAfterBackwardsThatRaisedAtDifferentPointsFindsTheMembersAlike) {
  const Events whole = {{0, 0}, {0, 1}, {0, 2}};
  Step({0}, {whole});
  for (std::size_t i = 0; i < members_.size(); ++i) {
    members_[i].Backward(Indices{0}, Events(whole.begin(), whole.begin() + static_cast<int>(i)));
    members_[i].order.AbandonBackward(/*raised=*/true);
    members_[i].Call();
    EXPECT_EQ(members_[i].order.DescribeLaunches(), "3 buckets of set 0");
  }
  Finish({0});
}

TEST_F(LaunchOrderTest, ABackwardThatIsNoStepLaunchesNothing) {
  Step({0}, {{{0, 0}, {0, 1}, {0, 2}}});
  members_[0].Backward({}, {kCall});
  members_[0].order.AbandonBackward(/*raised=*/false);
  EXPECT_THAT(members_[0].log, ElementsAre("call"));
  EXPECT_FALSE(members_[0].order.is_open());
}

// The members agree only on the sets that a step has and on its number of collectives. Each has its
// own gradients, in its own order, with the collectives anywhere among them.
TEST_F(LaunchOrderTest, SeededRandomBackwardsLaunchInOneOrder) {
  std::size_t overlapped = 0;
  for (unsigned seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    members_ = std::deque<OrderedMember>(3);
    Indices stepping;
    std::size_t calls = 0;
    for (int step = 0; step < 30; ++step) {
      while (stepping.empty() || random() % 5 == 0) {
        stepping.clear();
        for (std::uint32_t id = 0; id < kSets; ++id) {
          if (random() % 2 == 0) stepping.push_back(id);
        }
        calls = random() % 2 * (random() % 4);
      }
      std::vector<Events> events(members_.size(), Events(calls, kCall));
      for (Events& own : events) {
        for (const std::uint32_t id : stepping) {
          for (std::uint32_t index = 0; index < kBuckets; ++index) {
            if (random() % 8 != 0) own.push_back({id, index});
          }
        }
        std::ranges::shuffle(own, random);
      }
      const Indices idle =
          random() % 4 == 0 ? Indices{static_cast<std::uint32_t>(random() % kSets)} : Indices{};
      overlapped += Step(stepping, events, idle).size() - calls;
    }
  }
  EXPECT_GT(overlapped, 1000U);
}

}  // namespace
}  // namespace gradsync::internal
