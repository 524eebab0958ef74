// The arithmetic of an all-reduce in host memory.
#ifndef GRADSYNC_CLIENT_TRANSPORT_HOST_REDUCE_H_
#define GRADSYNC_CLIENT_TRANSPORT_HOST_REDUCE_H_

#include <cstdint>

#include "gradsync/dtype.h"

namespace gradsync::internal {

// Combines `count` elements of `operand` into `accumulator`; the two do not overlap. Integer sums
// wrap, and a minimum or maximum with NaN is NaN. `dtype` is neither kBool nor kInt16.
void ReduceOnHost(DType dtype, Reduction reduction, const void* operand, void* accumulator,
                  std::int64_t count);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_HOST_REDUCE_H_
