// Tests of the edge cases of sums, minima and maxima in host memory.
#include <array>
#include <cstdint>
#include <limits>

#include "client/transport/host/reduce.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace gradsync::internal {
namespace {

using testing::ElementsAre;
using testing::IsNan;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

TEST(HostReduceTest, IntegerSumsWrap) {
  std::int32_t sum = std::numeric_limits<std::int32_t>::max();
  const std::int32_t one = 1;
  ReduceOnHost(DType::kInt32, Reduction::kSum, &one, &sum, 1);
  EXPECT_EQ(sum, std::numeric_limits<std::int32_t>::min());
}

TEST(HostReduceTest, MinimumAndMaximumKeepNanFromEitherSide) {
  for (const Reduction reduction : {Reduction::kMin, Reduction::kMax}) {
    std::array<float, 2> result = {kNan, 1};
    const std::array<float, 2> operand = {1, kNan};
    ReduceOnHost(DType::kFloat32, reduction, operand.data(), result.data(), 2);
    EXPECT_THAT(result, ElementsAre(IsNan(), IsNan()));
  }
}

}  // namespace
}  // namespace gradsync::internal
