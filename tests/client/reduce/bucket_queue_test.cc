#include "client/reduce/bucket_queue.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/client/reduce/models.h"

namespace gradsync::internal {
namespace {

// Parameter 5 is in no bucket.
BucketQueue TwoEagerOneHeldOneDeferred() {
  v1::Plan plan;
  AddBucket(plan, v1::LAUNCH_EAGER, {0, 1});
  AddBucket(plan, v1::LAUNCH_EAGER, {2});
  AddBucket(plan, v1::LAUNCH_HELD, {3});
  AddBucket(plan, v1::LAUNCH_DEFERRED, {4});
  return {plan, 6};
}

TEST(BucketQueueTest, AFullBucketWaitsForThoseBeforeIt) {
  BucketQueue queue = TwoEagerOneHeldOneDeferred();
  queue.Arrive(2);
  queue.Arrive(0);
  EXPECT_FALSE(queue.next_is_ready());
  queue.Arrive(1);
  EXPECT_TRUE(queue.next_is_ready());
  queue.CountLaunch();
  EXPECT_TRUE(queue.next_is_ready());
  EXPECT_TRUE(queue.IsLaunched(1));
  EXPECT_FALSE(queue.IsLaunched(2));
}

TEST(BucketQueueTest, AHeldBucketIsNeverReadyAndADeferredOneIsNeverNext) {
  BucketQueue queue = TwoEagerOneHeldOneDeferred();
  for (std::size_t parameter = 0; parameter < 6; ++parameter) queue.Arrive(parameter);
  while (queue.next_is_ready()) queue.CountLaunch();
  EXPECT_EQ(queue.launched(), 2U);
  EXPECT_TRUE(queue.has_next());
  queue.CountLaunch();
  EXPECT_FALSE(queue.has_next());
  EXPECT_FALSE(queue.IsLaunched(4));
  EXPECT_FALSE(queue.IsLaunched(5));
}

TEST(BucketQueueTest, LaunchesOutliveABackwardThatRaisedButNotTheStep) {
  BucketQueue queue = TwoEagerOneHeldOneDeferred();
  for (const std::size_t parameter : {0, 1, 2}) queue.Arrive(parameter);
  queue.CountLaunch();
  queue.ForgetArrivals();
  EXPECT_TRUE(queue.IsLaunched(0));
  EXPECT_FALSE(queue.next_is_ready());
  queue.EndStep();
  EXPECT_FALSE(queue.IsLaunched(0));
}

TEST(BucketQueueTest, OnlyAFullEagerBucketIsReadyBeforeBackwardEnds) {
  BucketQueue queue = TwoEagerOneHeldOneDeferred();
  for (const std::size_t parameter : {0, 2, 3}) queue.Arrive(parameter);
  const auto end = BucketQueue::Time::max();
  EXPECT_THAT(queue.ReadyTimes(end), testing::ElementsAre(end, testing::Lt(end), end));
}

}  // namespace
}  // namespace gradsync::internal
