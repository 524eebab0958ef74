#include "client/transport/host/reduce.h"

#include <algorithm>
#include <cmath>
#include <concepts>
#include <type_traits>

#include "client/transport/host/vector.h"
#include "client/transport/support/scaling.h"

namespace gradsync::internal {
namespace {

template <Reduction kReduction, std::integral T>
T Combine(T a, T b) {
  using Unsigned = std::make_unsigned_t<T>;
  if constexpr (kReduction == Reduction::kMin) return std::min(a, b);
  if constexpr (kReduction == Reduction::kMax) return std::max(a, b);
  return static_cast<T>(static_cast<Unsigned>(a) + static_cast<Unsigned>(b));
}

// The minimum or maximum of two floating-point values. Their sums are done by AddVectors().
template <Reduction kReduction, typename T>
T Combine(T a, T b) {
  const auto wide_a = Widen(a);
  const auto wide_b = Widen(b);
  const bool a_wins = kReduction == Reduction::kMin ? wide_a < wide_b : wide_a > wide_b;
  return a_wins || std::isnan(wide_a) ? a : b;
}

template <Reduction kReduction, typename T>
void CombineAll(const T* __restrict operand, T* __restrict accumulator, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    accumulator[i] = Combine<kReduction>(accumulator[i], operand[i]);
  }
}

template <typename T>
void ReduceAs(Reduction reduction, const void* operand, void* accumulator, std::int64_t count) {
  const auto* const from = static_cast<const T*>(operand);
  auto* const to = static_cast<T*>(accumulator);
  switch (reduction) {
    case Reduction::kSum:
      if constexpr (std::integral<T>) CombineAll<Reduction::kSum>(from, to, count);
      return;
    case Reduction::kMin:
      return CombineAll<Reduction::kMin>(from, to, count);
    case Reduction::kMax:
      return CombineAll<Reduction::kMax>(from, to, count);
  }
}

}  // namespace

void ReduceOnHost(DType dtype, Reduction reduction, const void* operand, void* accumulator,
                  std::int64_t count) {
  const std::int64_t scalars = count * ScalarsPerElement(dtype);
  if (reduction == Reduction::kSum && IsDifferentiable(dtype)) {
    return AddVectors(ScalarTypeOf(dtype), operand, accumulator, scalars);
  }
  switch (ScalarTypeOf(dtype)) {
    case DType::kFloat16:
      return ReduceAs<Float16>(reduction, operand, accumulator, scalars);
    case DType::kBFloat16:
      return ReduceAs<BFloat16>(reduction, operand, accumulator, scalars);
    case DType::kFloat32:
      return ReduceAs<float>(reduction, operand, accumulator, scalars);
    case DType::kFloat64:
      return ReduceAs<double>(reduction, operand, accumulator, scalars);
    case DType::kUInt8:
      return ReduceAs<std::uint8_t>(reduction, operand, accumulator, scalars);
    case DType::kInt8:
      return ReduceAs<std::int8_t>(reduction, operand, accumulator, scalars);
    case DType::kInt32:
      return ReduceAs<std::int32_t>(reduction, operand, accumulator, scalars);
    case DType::kInt64:
      return ReduceAs<std::int64_t>(reduction, operand, accumulator, scalars);
    default:
      return;
  }
}

}  // namespace gradsync::internal
