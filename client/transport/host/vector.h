// The innermost loops of packing and summing in host memory. They work on contiguous scalars, with
// the widest vector instructions that this processor has. Their results equal those of the scalar
// code in support/scalar.h, except for the payload bits of NaNs.
#ifndef GRADSYNC_CLIENT_TRANSPORT_HOST_VECTOR_H_
#define GRADSYNC_CLIENT_TRANSPORT_HOST_VECTOR_H_

#include <cstdint>

#include "gradsync/dtype.h"

namespace gradsync::internal {

// Stores `from` times `scale` in `to`, and returns whether every result is finite. The two types
// are the same floating-point type, or one is float32 and the other float16 or bfloat16. The arrays
// are identical or do not overlap.
bool ScaleVectors(DType from_type, const void* from, double scale, DType to_type, void* to,
                  std::int64_t count);

// Does what memcpy does. memcpy's string instructions are five times as slow on some AMD processors
// when the two addresses have nearly the same offset within their pages, as a large tensor and a
// chunk of shared memory do.
void CopyBytes(const void* from, void* to, std::int64_t bytes);

// Adds `operand` to `accumulator`, element by element. `type` is a floating-point type.
void AddVectors(DType type, const void* operand, void* accumulator, std::int64_t count);

// Computes `values` times `scale` plus `sums`, and stores the result in both arrays. Returns
// whether every product was finite.
bool FusedSumVectors(float* values, double scale, float* sums, std::int64_t count);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_HOST_VECTOR_H_
