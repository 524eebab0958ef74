#include "client/reduce/launch_order.h"

#include <memory>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace gradsync::internal {
namespace {

std::shared_ptr<LaunchTraits> TraitsOf(Backend backend, bool has_hook = false) {
  auto traits = std::make_shared<LaunchTraits>();
  traits->Declare(backend, has_hook);
  return traits;
}

TEST(LaunchOrderTest, ALoneOrderedSetOverlapsBesideSetsThatNeedNoOrder) {
  const auto nccl = TraitsOf(Backend::kNccl);
  const auto cpu = TraitsOf(Backend::kCpu);
  LaunchOrder order(std::vector{nccl, cpu});
  for (const auto& set : {nccl, cpu, nccl}) order.Reach(set);
  EXPECT_TRUE(order.MayLaunch(*nccl));
  EXPECT_TRUE(order.MayLaunch(*cpu));
}

TEST(LaunchOrderTest, TwoExpectedSetsBothWaitButOnlyInThatBackward) {
  const auto nccl = TraitsOf(Backend::kNccl);
  const auto hooked = TraitsOf(Backend::kCpu, /*has_hook=*/true);
  LaunchOrder order(std::vector{nccl, hooked});
  order.Reach(nccl);
  EXPECT_FALSE(order.MayLaunch(*nccl));
  EXPECT_FALSE(order.MayLaunch(*hooked));
  EXPECT_TRUE(LaunchOrder(std::vector{nccl}).MayLaunch(*nccl));
}

TEST(LaunchOrderTest, AnUnexpectedSecondSetEndsOverlapForGood) {
  const auto first = TraitsOf(Backend::kNccl);
  const auto second = TraitsOf(Backend::kNccl);
  LaunchOrder order(std::vector{first});
  order.Reach(first);
  order.Reach(second);
  EXPECT_FALSE(order.MayLaunch(*first));
  EXPECT_FALSE(LaunchOrder(std::vector{second}).MayLaunch(*second));
}

TEST(LaunchOrderTest, ACollectiveEndsOverlapWheneverInBackwardItComes) {
  for (const bool comes_first : {false, true}) {
    const auto nccl = TraitsOf(Backend::kNccl);
    const auto staged = TraitsOf(Backend::kStaged);
    LaunchOrder order(std::vector{nccl, staged});
    if (comes_first) order.NoteCollective();
    order.Reach(nccl);
    order.Reach(staged);
    if (!comes_first) order.NoteCollective();
    EXPECT_FALSE(order.MayLaunch(*nccl));
    EXPECT_FALSE(LaunchOrder(std::vector{nccl}).MayLaunch(*nccl));
    EXPECT_TRUE(order.MayLaunch(*staged));
  }
}

}  // namespace
}  // namespace gradsync::internal
