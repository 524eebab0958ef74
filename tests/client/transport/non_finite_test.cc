// Tests that every transport sets the non-finite flag of a tensor that holds NaN or infinity.
#include <cmath>
#include <memory>
#include <vector>

#include "gtest/gtest.h"
#include "tests/client/transport/harness/members.h"
#include "tests/client/transport/harness/test_tensor.h"

namespace gradsync::internal {
namespace {

class NonFiniteFlagTest : public EachKind {};

TEST_P(NonFiniteFlagTest, IsSetOnlyOnTheMemberAndTensorWithTheValue) {
  RunConnected(GetParam(), 2, [](Member& member) {
    const std::unique_ptr<Slot> slot = member.transport->NewSlot();
    for (const DType dtype : kReducibleTypes) {
      if (!IsDifferentiable(dtype)) continue;
      TestTensors tensors(dtype, {{{40}, {1}}, {{4, 5}, {1, 4}}, {{9}, {1}}});
      const std::int64_t parts = IsComplex(dtype) ? 2 : 1;
      const std::int64_t bad = member.index == 0 ? (parts * 40) - 1 : parts * 47;
      const double value = member.index == 0 ? INFINITY : NAN;
      tensors.Fill([&](std::int64_t i) { return i == bad ? value : 65000; });
      const NonFiniteFlags flags = member.transport->NewNonFiniteFlags(3).value();
      std::vector<Segment> segments = tensors.Segments();
      for (int i = 0; i < 3; ++i) segments[i].non_finite_flag = flags.get() + i;
      ASSERT_OK(member.Start(*slot, {.dtype = dtype, .count = tensors.count(), .mark = 9}, segments,
                             member.index == 0 ? 1 : 0.5));
      ASSERT_OK(member.Finish(*slot, segments));
      for (int i = 0; i < 3; ++i) {
        EXPECT_EQ(flags.get()[i], i == member.index ? 9 : 0) << NameOf(dtype) << ", tensor " << i;
      }
    }
  });
}

TEST_P(NonFiniteFlagTest, IsSetForAValueThatOverflowsTheNarrowType) {
  RunConnected(GetParam(), 2, [](Member& member) {
    std::vector<float> values(64, 65519);
    values[20] = member.index == 1 ? 65520 : 0;
    const NonFiniteFlags flag = member.transport->NewNonFiniteFlags(1).value();
    const Segment all = {.data = values.data(), .count = 64, .non_finite_flag = flag.get()};
    ASSERT_OK(member.Run({.dtype = DType::kFloat16, .count = 64, .mark = 9, .narrowed = true},
                         {{&all, 1}}));
    EXPECT_EQ(*flag, member.index * 9);
  });
}

INSTANTIATE_TEST_SUITE_P(Transports, NonFiniteFlagTest, EachKind::Kinds(), EachKind::Name);

}  // namespace
}  // namespace gradsync::internal
