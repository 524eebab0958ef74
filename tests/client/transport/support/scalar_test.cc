// Tests of the conversions to and from float16 and bfloat16.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "client/transport/support/scalar.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace gradsync::internal {
namespace {

using testing::IsNan;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <typename T>
int NarrowedBits(float value) {
  T result;
  Narrow(value, result);
  return result.bits;
}

// Checks every finite value against the format's definition, and both sides of every tie.
template <typename T>
void CheckFormat(int mantissa_bits) {
  const int infinity = 0x7fff >> mantissa_bits << mantissa_bits;
  const int bias = infinity >> mantissa_bits >> 1;
  const auto value_of = [&](int bits) {
    const int exponent = bits >> mantissa_bits;
    const int mantissa =
        (bits & ((1 << mantissa_bits) - 1)) + (exponent > 0 ? 1 << mantissa_bits : 0);
    return std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  };
  for (int bits = 0; bits < infinity; ++bits) {
    const auto value = static_cast<float>(value_of(bits));
    const auto tie = static_cast<float>((value_of(bits) + value_of(bits + 1)) / 2);
    ASSERT_EQ(Widen(T{static_cast<std::uint16_t>(bits)}), value);
    ASSERT_EQ(NarrowedBits<T>(value), bits);
    ASSERT_EQ(NarrowedBits<T>(-value), bits | 0x8000);
    ASSERT_EQ(NarrowedBits<T>(std::nextafter(tie, 0.0F)), bits);
    ASSERT_EQ(NarrowedBits<T>(tie), bits + (bits % 2));
    ASSERT_EQ(NarrowedBits<T>(std::nextafter(tie, kInfinity)), bits + 1);
  }
  EXPECT_EQ(Widen(T{static_cast<std::uint16_t>(infinity)}), kInfinity);
  EXPECT_EQ(NarrowedBits<T>(-kInfinity), infinity | 0x8000);
  EXPECT_THAT(Widen(T{static_cast<std::uint16_t>(infinity + 1)}), IsNan());
  for (const std::uint32_t nan : {0x7f800001U, 0x7fffffffU, 0xffffffffU}) {
    EXPECT_GT(NarrowedBits<T>(std::bit_cast<float>(nan)) & 0x7fff, infinity);
  }
}

TEST(ScalarTest, Float16RoundsToNearestEven) { CheckFormat<Float16>(10); }
TEST(ScalarTest, BFloat16RoundsToNearestEven) { CheckFormat<BFloat16>(7); }

TEST(ScalarTest, TheScaleIsNotRoundedToTheNarrowType) {
  BFloat16 value;
  Narrow(5, value);
  // 5/3 is nearest to 213/128. With 1/3 in bfloat16 it would be 214/128.
  EXPECT_EQ(Widen(Multiply<BFloat16>(1.0 / 3)(value)), 213.0F / 128);
  EXPECT_EQ(Multiply<double>(1.0 / 3)(3), 1);
}

}  // namespace
}  // namespace gradsync::internal
