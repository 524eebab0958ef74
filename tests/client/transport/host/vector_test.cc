// Compares the vectorised arithmetic with the scalar code, in each instruction set that this host
// has.
#include <hwy/targets.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <random>
#include <vector>

#include "client/transport/host/vector.h"
#include "client/transport/support/scalar.h"
#include "gtest/gtest.h"

namespace gradsync::internal {
namespace {

constexpr std::int64_t kCount = (1 << 16) + 3;

// With seed 0, returns every bit pattern of a 16-bit type. Wider types get bfloat16's patterns as
// their upper bits, with lower bits at and beside the rounding ties of both 16-bit types.
template <typename T>
std::vector<T> Values(int seed) {
  constexpr std::array<std::uint32_t, 7> kLowBits = {0,      0x0fff, 0x1000, 0x3000,
                                                     0x7fff, 0x8000, 0xf000};
  std::mt19937_64 random(seed);
  std::vector<T> values(kCount);
  for (std::uint32_t i = 0; i < kCount; ++i) {
    const auto upper = static_cast<std::uint16_t>(seed == 0 ? i : random());
    if constexpr (sizeof(T) == 2) {
      values[i] = {upper};
    } else {
      values[i] =
          std::bit_cast<float>(std::uint32_t{upper} << 16 | kLowBits[random() % kLowBits.size()]);
    }
  }
  return values;
}

template <typename T>
bool IsSame(T a, T b) {
  const auto x = Widen(a);
  const auto y = Widen(b);
  return std::isnan(x) ? std::isnan(y) : x == y && std::signbit(x) == std::signbit(y);
}

template <typename From, typename To>
void CheckScaling(DType from_type, DType to_type, double scale) {
  using Wide = decltype(Widen(To{}));
  const std::vector<From> from = Values<From>(0);
  std::vector<To> to(kCount);
  constexpr std::int64_t kStretch = 37;
  for (std::int64_t begin = 0; begin < kCount; begin += kStretch) {
    const std::int64_t end = std::min(begin + kStretch, kCount);
    const bool told =
        ScaleVectors(from_type, &from[begin], scale, to_type, &to[begin], end - begin);
    bool finite = true;
    for (std::int64_t i = begin; i < end; ++i) {
      To expected;
      Narrow(Widen(from[i]) * static_cast<Wide>(scale), expected);
      ASSERT_TRUE(IsSame(to[i], expected))
          << NameOf(from_type) << " to " << NameOf(to_type) << " at " << i;
      finite &= std::isfinite(Widen(expected));
    }
    ASSERT_EQ(told, finite) << NameOf(to_type) << " from " << begin;
  }
}

template <typename T>
void CheckType(DType type) {
  for (const double scale : {1.0, 1.0 / 3}) {
    CheckScaling<T, T>(type, type, scale);
    if constexpr (sizeof(T) == 2) {
      CheckScaling<float, T>(DType::kFloat32, type, scale);
      CheckScaling<T, float>(type, DType::kFloat32, scale);
    }
  }
  const std::vector<T> a = Values<T>(0);
  const std::vector<T> b = Values<T>(1);
  std::vector<T> sum = a;
  AddVectors(type, b.data(), sum.data(), kCount);
  for (std::int64_t i = 0; i < kCount; ++i) {
    T expected;
    Narrow(Widen(a[i]) + Widen(b[i]), expected);
    ASSERT_TRUE(IsSame(sum[i], expected)) << NameOf(type) << " at " << i;
  }
}

TEST(VectorTest, MatchesTheScalarCodeInEveryInstructionSet) {
  for (std::int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= targets - 1) {
    SCOPED_TRACE(hwy::TargetName(targets & -targets));
    hwy::SetSupportedTargetsForTest(targets);
    CheckType<Float16>(DType::kFloat16);
    CheckType<BFloat16>(DType::kBFloat16);
    CheckType<float>(DType::kFloat32);
    CheckType<double>(DType::kFloat64);
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace
}  // namespace gradsync::internal
