// The element types of tensors, and the ways in which an all-reduce can combine them.
#ifndef GRADSYNC_DTYPE_H_
#define GRADSYNC_DTYPE_H_

#include <cstdint>
#include <string_view>

#include "gradsync/export.h"

namespace gradsync {

// Element types. The values are those of `gradsync.v1.DataType`.
enum class DType : std::uint8_t {
  kFloat16 = 1,
  kBFloat16 = 2,
  kFloat32 = 3,
  kFloat64 = 4,
  kComplex32 = 5,
  kComplex64 = 6,
  kComplex128 = 7,
  kBool = 8,
  kUInt8 = 9,
  kInt8 = 10,
  kInt16 = 11,
  kInt32 = 12,
  kInt64 = 13,
};

// How an all-reduce combines values. Complex numbers have only kSum.
enum class Reduction : std::uint8_t { kSum, kMin, kMax };

// Returns the bytes in one element, or zero if `dtype` is not one of the enumerators.
GRADSYNC_EXPORT int SizeOf(DType dtype);

// PyTorch's name for the type, such as "bfloat16".
GRADSYNC_EXPORT std::string_view NameOf(DType dtype);

// Whether gradients can have this type: floating-point or complex.
constexpr bool IsDifferentiable(DType dtype) {
  return dtype >= DType::kFloat16 && dtype <= DType::kComplex128;
}

constexpr bool IsComplex(DType dtype) {
  return dtype >= DType::kComplex32 && dtype <= DType::kComplex128;
}

}  // namespace gradsync

#endif  // GRADSYNC_DTYPE_H_
