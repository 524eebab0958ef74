// Tests of packing and unpacking in host memory.
#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "client/transport/host/pack.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/client/transport/harness/test_tensor.h"

namespace gradsync::internal {
namespace {

using Dims = std::vector<std::int64_t>;
using testing::ElementsAre;

TEST(HostPackTest, MatchesElementwiseIndexingForEveryTypeAndLayout) {
  for (const DType dtype : kReducibleTypes) {
    SCOPED_TRACE(NameOf(dtype));
    const double scale = IsDifferentiable(dtype) ? 0.5 : 1;
    TestTensors source(dtype, AwkwardShapes());
    TestTensors expected = source;
    TestTensors destination = source;
    source.Fill([](std::int64_t i) { return i % 101; });
    expected.Fill([&](std::int64_t i) { return static_cast<double>(i % 101) * scale; });

    std::vector<std::byte> flat(source.count() * SizeOf(dtype));
    PackOnHost(dtype, source.Segments(), scale, flat.data());
    EXPECT_TRUE(flat == expected.Flat());
    UnpackOnHost(dtype, flat.data(), 1 / scale, destination.Segments());
    EXPECT_TRUE(destination.storage == source.storage);
  }
}

TEST(HostPackTest, ExpandsZeroStridesZeroesNullsAndLeavesGaps) {
  std::array<float, 2> values = {1, 2};
  const std::vector<Segment> sources = {
      {values.data(), 0, 4, MakeLayout(Dims{2, 2}, Dims{1, 0}).value()}, {nullptr, 5, 2}};
  std::vector<float> flat(8, 9);
  PackOnHost(DType::kFloat32, sources, 2, flat.data());
  EXPECT_THAT(flat, ElementsAre(2, 2, 4, 4, 9, 0, 0, 9));
}

}  // namespace
}  // namespace gradsync::internal
