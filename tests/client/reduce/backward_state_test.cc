#include "client/reduce/backward_state.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/client/reduce/models.h"

namespace gradsync::internal {
namespace {

// Parameter 0 is dense and arrives twice, 1 is sparse and late, 2 is frozen, and 3 is unused.
BackwardState MixedBackward(Role role, float* memory) {
  BackwardState backward;
  backward.Reset(4);
  backward.set_role(role);
  backward.gradient(0) = {.form = Gradient::Form::kDense, .memory = {memory}, .used = true};
  backward.gradient(1) = {.form = Gradient::Form::kRows, .rows = {7, 1}, .used = true};
  backward.gradient(2) = {.frozen = true};
  EXPECT_TRUE(backward.Arrive(1));
  EXPECT_TRUE(backward.Arrive(0));
  EXPECT_FALSE(backward.Arrive(0));
  backward.MarkLate(1);
  return backward;
}

TEST(BackwardStateTest, TheReportDescribesEachGradient) {
  float memory = 0;
  const BackwardState backward = MixedBackward(Role::kStep, &memory);
  const v1::SetReport report = backward.Report();
  EXPECT_EQ(report.used(), BitmapOf({0, 1}));
  EXPECT_EQ(report.dense(), BitmapOf({0}));
  EXPECT_EQ(report.repeated(), BitmapOf({0}));
  EXPECT_EQ(report.late(), BitmapOf({1}));
  EXPECT_EQ(report.frozen(), BitmapOf({2}));
  ASSERT_EQ(report.sparse_size(), 1);
  EXPECT_EQ(report.sparse(0).rows(), 7U);
  EXPECT_THAT(Indices(backward.arrival_order().begin(), backward.arrival_order().end()),
              testing::ElementsAre(1, 0));
  EXPECT_EQ(backward.Contribution(0).data, &memory);
  EXPECT_THAT(backward.WithoutDenseGradient(BitmapOf({0, 1, 3})), testing::ElementsAre(1, 3));
}

TEST(BackwardStateTest, ASkippingRankContributesNothingOfWhatItHolds) {
  float memory = 0;
  const BackwardState backward = MixedBackward(Role::kSkip, &memory);
  const v1::SetReport report = backward.Report();
  EXPECT_TRUE(report.skipped());
  EXPECT_EQ(report.dense(), "");
  EXPECT_EQ(report.sparse(0).rows(), 0U);
  EXPECT_EQ(backward.Contribution(0).data, nullptr);
}

}  // namespace
}  // namespace gradsync::internal
