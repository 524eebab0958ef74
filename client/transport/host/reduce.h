// Combines two contiguous arrays in host memory: the arithmetic of an all-reduce.
#ifndef GRADSYNC_CLIENT_TRANSPORT_HOST_REDUCE_H_
#define GRADSYNC_CLIENT_TRANSPORT_HOST_REDUCE_H_

#include <cstdint>

#include "gradsync/dtype.h"

namespace gradsync::internal {

// Combines `count` elements of `operand` into `accumulator`. The two arrays must not overlap, and
// `dtype` must be neither kBool nor kInt16. Integer sums wrap around. A minimum or maximum is NaN
// if either value is.
void ReduceOnHost(DType dtype, Reduction reduction, const void* operand, void* accumulator,
                  std::int64_t count);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_HOST_REDUCE_H_
