// Tests of how a tensor's sizes and strides are simplified.
#include <cstdint>
#include <vector>

#include "client/transport/layout.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace gradsync::internal {
namespace {

using Dims = std::vector<std::int64_t>;
using testing::ElementsAre;

TEST(LayoutTest, DenseAndEmptyTensorsAreContiguous) {
  EXPECT_EQ(MakeLayout({}, {})->dims, 0);
  EXPECT_EQ(MakeLayout(Dims{2, 1, 3}, Dims{3, 99, 1})->dims, 0);
  EXPECT_EQ(MakeLayout(Dims{2, 0, 3}, Dims{1, 7, 2})->dims, 0);
}

TEST(LayoutTest, MergesNeighboursAndKeepsTheirOrder) {
  const Layout channels_last = MakeLayout(Dims{2, 3, 4, 5}, Dims{60, 1, 15, 3}).value();
  ASSERT_EQ(channels_last.dims, 3);
  EXPECT_THAT(Dims(channels_last.sizes, channels_last.sizes + 3), ElementsAre(2, 3, 20));
  EXPECT_THAT(Dims(channels_last.strides, channels_last.strides + 3), ElementsAre(60, 1, 3));
}

TEST(LayoutTest, RefusesOnlyWhatStaysTooDeep) {
  EXPECT_EQ(MakeLayout(Dims(Layout::kMaxDims, 2), Dims(Layout::kMaxDims, 1))->dims, 12);
  EXPECT_EQ(MakeLayout(Dims(20, 2), Dims(20, 0))->dims, 1);
  EXPECT_TRUE(absl::IsUnimplemented(MakeLayout(Dims(13, 2), Dims(13, 1)).status()));
}

}  // namespace
}  // namespace gradsync::internal
