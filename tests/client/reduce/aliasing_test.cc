#include "client/reduce/aliasing.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>

namespace gradsync::internal {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

GradientSpan FloatsAt(GradientId id, std::size_t first, const Dims& shape,
                      const Dims& strides = {}) {
  static const std::array<float, 32> memory = {};
  return SpanOf(id, &memory.at(first), DType::kFloat32, shape, strides);
}

TEST(AliasingTest, NeighboursAndEmptyGradientsDoNotOverlap) {
  EXPECT_THAT(FindAliased({FloatsAt({0, 0}, 4, {4}), FloatsAt({0, 1}, 0, {2, 2}, {1, 2}),
                           FloatsAt({0, 2}, 5, {0})}),
              IsEmpty());
}

TEST(AliasingTest, FindsPartsOfAGradientOfAnySet) {
  EXPECT_THAT(FindAliased({FloatsAt({1, 0}, 6, {2}), FloatsAt({0, 0}, 0, {8}),
                           FloatsAt({0, 1}, 2, {2}), FloatsAt({0, 2}, 8, {2})}),
              ElementsAre(GradientId(0, 1), GradientId(1, 0)));
}

TEST(AliasingTest, FollowsStrides) {
  EXPECT_THAT(FindAliased({FloatsAt({0, 0}, 0, {2}, {9}), FloatsAt({0, 1}, 9, {1}),
                           FloatsAt({0, 2}, 20, {4}, {0})}),
              ElementsAre(GradientId(0, 1), GradientId(0, 2)));
}

}  // namespace
}  // namespace gradsync::internal
