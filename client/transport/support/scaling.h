// Maps a dtype and a scale, known at run time, to the function object of scalar.h that applies that
// scale.
#ifndef GRADSYNC_CLIENT_TRANSPORT_SUPPORT_SCALING_H_
#define GRADSYNC_CLIENT_TRANSPORT_SUPPORT_SCALING_H_

#include <cstdint>

#include "client/transport/support/scalar.h"
#include "gradsync/dtype.h"

namespace gradsync::internal {

// A complex element is a pair of scalars.
constexpr int ScalarsPerElement(DType dtype) { return IsComplex(dtype) ? 2 : 1; }

// Returns the type of the real and imaginary parts of a complex `dtype`, and any other `dtype`
// unchanged.
constexpr DType ScalarTypeOf(DType dtype) {
  switch (dtype) {
    case DType::kComplex32:
      return DType::kFloat16;
    case DType::kComplex64:
      return DType::kFloat32;
    case DType::kComplex128:
      return DType::kFloat64;
    default:
      return dtype;
  }
}

// Calls `visit` with the Multiply or KeepBits object that applies `scale` to the scalars of
// `dtype`. With `as_numbers`, a floating-point type gets a Multiply even for a scale of 1, so that
// its values can be checked for NaN.
template <typename Visitor>
void VisitScaling(DType dtype, double scale, const Visitor& visit, bool as_numbers = false) {
  const DType scalar = ScalarTypeOf(dtype);
  if (scale != 1 || as_numbers) {
    if (scalar == DType::kFloat16) return visit(Multiply<Float16>(scale));
    if (scalar == DType::kBFloat16) return visit(Multiply<BFloat16>(scale));
    if (scalar == DType::kFloat32) return visit(Multiply<float>(scale));
    if (scalar == DType::kFloat64) return visit(Multiply<double>(scale));
  }
  switch (SizeOf(scalar)) {
    case 1:
      return visit(KeepBits<std::uint8_t>{});
    case 2:
      return visit(KeepBits<std::uint16_t>{});
    case 4:
      return visit(KeepBits<std::uint32_t>{});
    default:
      return visit(KeepBits<std::uint64_t>{});
  }
}

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_SUPPORT_SCALING_H_
