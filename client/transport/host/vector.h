// Vectorised arithmetic on contiguous floating-point scalars, in the widest instructions that this
// processor has. Results are those of scalar.h, but for the payloads of NaNs.
#ifndef GRADSYNC_CLIENT_TRANSPORT_HOST_VECTOR_H_
#define GRADSYNC_CLIENT_TRANSPORT_HOST_VECTOR_H_

#include <cstdint>

#include "gradsync/dtype.h"

namespace gradsync::internal {

// Stores `from` times `scale` in `to`, and returns whether every result is finite. The types are
// equal, or float32 and one of 16 bits. The arrays are the same or do not overlap.
bool ScaleVectors(DType from_type, const void* from, double scale, DType to_type, void* to,
                  std::int64_t count);

// As memcpy, whose string instructions are five times as slow on some AMD processors when the two
// addresses lie close within their pages, as a large tensor's and a chunk's do.
void CopyBytes(const void* from, void* to, std::int64_t bytes);

void AddVectors(DType type, const void* operand, void* accumulator, std::int64_t count);

// Stores `values` times `scale` plus `sums` in both. Returns whether every product is finite.
bool FoldVectors(float* values, double scale, float* sums, std::int64_t count);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_HOST_VECTOR_H_
