#include "client/reduce/hook_plan.h"

#include <utility>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/client/reduce/models.h"

namespace gradsync::internal {
namespace {

using BucketList = std::vector<Indices>;

HookPlan PlanOf(HookSizing sizing, const v1::Parameters& parameters) {
  HookPlan plan(std::move(sizing));
  plan.Redeclare(parameters.specs());
  return plan;
}

v1::Parameters FiveFloats() { return ParametersOf({{"a"}, {"b"}, {"c"}, {"d"}, {"e"}}); }

TEST(HookPlanTest, BucketsFollowArrivalAndThenTheReverseOfDefinition) {
  const HookPlan plan = PlanOf({.limits = {4, 8}}, FiveFloats());
  const ParameterOrders orders{.arrived = {2, 0}, .defined = {0, 1, 2, 3, 4}};
  EXPECT_EQ(BucketsOf(plan.Propose(BitmapOf({0, 1, 2, 4}), orders)),
            (BucketList{{2}, {0, 4}, {1}}));
}

TEST(HookPlanTest, ByDefinitionEveryTrainableParameterHasABucketAndTheLastComesFirst) {
  const HookPlan plan = PlanOf({.limits = {4, 8}, .by_definition = true}, FiveFloats());
  const ParameterOrders orders{.defined = {4, 3, 2, 1, 0}, .dense = {0, 1, 3, 4}};
  EXPECT_EQ(BucketsOf(plan.Propose(BitmapOf({1}), orders)), (BucketList{{0}, {3, 1}, {4}}));
}

TEST(HookPlanTest, EachDtypeHasBucketsAndLimitsOfItsOwn) {
  const auto half = v1::DATA_TYPE_FLOAT16;
  const HookPlan plan =
      PlanOf({.limits = {4, 100}}, ParametersOf({{"a"}, {"b", 2, half}, {"c"}, {"d", 2, half}}));
  EXPECT_EQ(BucketsOf(plan.Propose(BitmapOf({0, 1, 2, 3}), {.arrived = {0, 1, 3, 2}})),
            (BucketList{{0}, {1}, {2}, {3}}));
}

TEST(HookPlanTest, LaterBucketsGoAtTheEnd) {
  HookPlan plan = PlanOf({.limits = {100}}, FiveFloats());
  plan.Append(plan.Propose(BitmapOf({3, 4}), {}));
  EXPECT_TRUE(plan.Covers(BitmapOf({3})));
  EXPECT_FALSE(plan.Covers(BitmapOf({0, 3})));
  plan.Append(plan.Propose(BitmapOf({0, 3}), {}));
  EXPECT_EQ(BucketsOf(plan.plan()), (BucketList{{3, 4}, {0}}));
}

TEST(HookPlanTest, BucketsKeepTheirParametersWhenIndicesChange) {
  HookPlan plan = PlanOf({.limits = {8}}, FiveFloats());
  plan.Append(plan.Propose(BitmapOf({0, 1, 2, 3, 4}), {}));
  EXPECT_EQ(plan.FirstRemoved(FiveFloats().specs()), std::nullopt);

  const v1::Parameters changed = ParametersOf({{"0"}, {"a"}, {"b"}, {"c", 2}, {"e"}});
  EXPECT_EQ(plan.FirstRemoved(changed.specs()), "c");
  plan.Redeclare(changed.specs());
  EXPECT_EQ(BucketsOf(plan.plan()), (BucketList{{1, 2}, {4}}));
  EXPECT_FALSE(plan.Covers(BitmapOf({3})));
}

}  // namespace
}  // namespace gradsync::internal
