#include "client/vote/rules/planner.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "client/vote/rules/set_tally.h"
#include "common/as_span.h"
#include "common/bitmap.h"

namespace gradsync::internal {
namespace {

using Indices = std::vector<std::uint32_t>;

v1::Parameters Model(const std::vector<int>& kibibytes) {
  v1::Parameters parameters;
  for (const std::int64_t size : kibibytes) {
    v1::TensorSpec& spec = *parameters.add_specs();
    spec.set_dtype(v1::DATA_TYPE_FLOAT32);
    spec.mutable_shape()->add_sizes(size * 256);
  }
  return parameters;
}

std::string Bitmap(const Indices& indices) {
  std::string bitmap;
  for (const std::uint32_t index : indices) SetBit(bitmap, index);
  return bitmap;
}

// Every rank uses `order`, and reports it if the planner asked, unless `orders` has the reports.
bool Step(Planner& planner, const Indices& order, StepSummary step = {},
          std::vector<Indices> orders = {}) {
  step.used_by_any = Bitmap(order);
  if (step.used_by_all.empty()) step.used_by_all = step.used_by_any;
  if (planner.wants_arrival_order() && orders.empty()) orders = {order};
  v1::SetTally tally;
  for (const Indices& each : orders) {
    v1::SetReport report;
    report.mutable_arrival_order()->Add(each.begin(), each.end());
    MergeTally(TallyOf(report, 0), 0, tally);
  }
  step.arrival_sums = AsSpan(tally.arrival_sums());
  step.arrival_counts = AsSpan(tally.arrival_counts());
  return planner.Observe(step);
}

// Such as "E2,1 H3 D0".
std::string Layout(const Planner& planner) {
  std::vector<std::string> buckets;
  for (const v1::Bucket& bucket : planner.plan().buckets()) {
    buckets.push_back("?EHD"[bucket.launch()] + absl::StrJoin(bucket.parameters(), ","));
  }
  return absl::StrJoin(buckets, " ");
}

TEST(PlannerTest, FirstPlanDefersByDtypeAndSize) {
  v1::Parameters model = Model({2, 2, 2, 2});
  model.mutable_specs(1)->set_dtype(v1::DATA_TYPE_INT32);
  EXPECT_EQ(Layout(Planner(model, 4096, 1)), "D1 D0,2 D3");
}

TEST(PlannerTest, FirstAndLastEagerBucketsAreSmall) {
  Planner planner(Model({1024, 8192, 8192, 16384, 16384, 512, 512}), 0, 1);
  EXPECT_TRUE(Step(planner, {6, 5, 4, 3, 2, 1, 0}));
  EXPECT_EQ(Layout(planner), "E6,5 E4,3 E2,1 E0");
  EXPECT_FALSE(planner.wants_arrival_order());
  for (int step = 0; step < 500; ++step) EXPECT_FALSE(Step(planner, {6, 5, 4, 3, 2, 1, 0}));
}

TEST(PlannerTest, TiersHaveBucketsOfTheirOwnAndOrdersAreMerged) {
  Planner planner(Model({1, 1, 1, 1, 1, 1, 1, 1}), 0, 1);
  const Indices first{2, 1, 0, 4, 5};
  const Indices second{1, 0, 4, 5};
  Step(planner, {0, 1, 2, 3, 4, 5, 6},
       {.used_by_all = Bitmap({0, 1, 3, 4, 5, 6}),
        .repeated = Bitmap({4}),
        .sparse = Bitmap({5, 6})},
       {first, second});
  EXPECT_EQ(Layout(planner), "E1,0 E2,3 H4 D5,6,7");
}

TEST(PlannerTest, LateGradientIsHeldAtOnceAndForgivenSlowly) {
  Planner planner(Model({1, 1}), 0, 1);
  Step(planner, {1, 0});
  EXPECT_TRUE(Step(planner, {1, 0}, {.changed = Bitmap({1})}));
  for (int step = 0; step < 60; ++step) Step(planner, {1, 0});
  EXPECT_EQ(Layout(planner), "E0 H1");
  for (int step = 0; step < 10; ++step) Step(planner, {1, 0});
  EXPECT_EQ(Layout(planner), "E1,0");
}

TEST(PlannerTest, FreezingAndUnfreezingReachThePlanInThreeSteps) {
  Planner planner(Model({1, 1, 1}), 0, 1);
  for (int step = 0; step < 40; ++step) Step(planner, {2}, {.frozen_on_all = Bitmap({0, 1})});
  EXPECT_EQ(Layout(planner), "E2 D0,1");
  for (int step = 0; step < 3; ++step) Step(planner, {2, 1, 0});
  EXPECT_EQ(Layout(planner), "E2,1,0");
  for (int step = 0; step < 3; ++step) Step(planner, {1, 0}, {.frozen_on_all = Bitmap({2})});
  EXPECT_EQ(Layout(planner), "E1,0 D2");
}

TEST(PlannerTest, AlternatingObjectivesSettle) {
  Planner planner(Model({1, 1, 1}), 0, 1);
  for (std::uint32_t step = 0; step < 1000; ++step) Step(planner, {1 + (step % 2), 0});
  EXPECT_EQ(Layout(planner), "E0 E1,2");
  EXPECT_LE(planner.plan().version(), 5);
  EXPECT_FALSE(planner.wants_arrival_order());
}

TEST(PlannerTest, MixtureOfExpertsIsReplannedRarely) {
  constexpr std::uint32_t kExperts = 64;
  for (const std::uint32_t percent : {3, 10, 25, 50, 90}) {
    std::mt19937 random(percent);
    Planner planner(Model(std::vector<int>(kExperts + 1, 1)), 0, 1);
    for (int step = 0; step < 2000; ++step) {
      Indices order;
      for (std::uint32_t expert = 1; expert <= kExperts; ++expert) {
        if (random() % 100 < percent) order.push_back(expert);
      }
      order.push_back(0);
      Step(planner, order);
    }
    EXPECT_LE(planner.plan().version(), 20) << percent << "% use";
  }
}

TEST(PlannerTest, ARestoredPlannerMakesTheSamePlans) {
  const v1::Parameters model = Model(std::vector<int>(12, 600));
  for (std::uint32_t seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    Planner original(model, 0, 1);
    Planner resumed(model, 0, 1);
    for (std::uint32_t step = 0; step < 300; ++step) {
      Indices order;
      for (std::uint32_t index = 0; index < 12; ++index) {
        if (random() % 12 <= (index + (step / 60)) % 12) order.push_back(index);
      }
      std::ranges::shuffle(order, random);
      const StepSummary summary{.changed = random() % 90 == 0 ? Bitmap({3}) : ""};
      Step(original, order, summary);
      Step(resumed, order, summary, {order});  // As in a rank's first step, the order is unasked.
      ASSERT_EQ(Layout(resumed), Layout(original)) << "seed " << seed << ", step " << step;
      const v1::PlannerState state = resumed.Save();
      resumed = Planner(model, 0, 1);
      resumed.Restore(state, model);
    }
    EXPECT_GT(original.plan().version(), 3);
  }
}

TEST(PlannerTest, IgnoresTheStateOfAnotherModel) {
  Planner other(Model({1, 1, 1}), 0, 1);
  Step(other, {2, 1, 0});
  Planner planner(Model({1, 1}), 0, 1);
  planner.Restore(other.Save(), Model({1, 1}));
  EXPECT_EQ(Layout(planner), "D0,1");
}

TEST(PlannerTest, StopsAskingForAnOrderThatNeverComes) {
  Planner planner(Model({1}), 0, 1);
  for (int step = 0; step < 20; ++step) {
    planner.Observe({.used_by_any = Bitmap({0}), .used_by_all = Bitmap({0})});
  }
  EXPECT_FALSE(planner.wants_arrival_order());
  EXPECT_EQ(Layout(planner), "E0");
}

}  // namespace
}  // namespace gradsync::internal
