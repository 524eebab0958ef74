// Finds gradients that share memory. Autograd can give two parameters views of one tensor, and
// their averages can differ, so all but one of them must be copied before any is overwritten.
#ifndef GRADSYNC_CLIENT_REDUCE_OVERLAP_H_
#define GRADSYNC_CLIENT_REDUCE_OVERLAP_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/tensor.h"

namespace gradsync::internal {

// The position of a set among those of one backward, and the index of a parameter in that set.
using GradientId = std::pair<std::size_t, std::size_t>;

// The bytes from a gradient's first element to the end of its last.
struct GradientSpan {
  GradientId id;
  std::uintptr_t begin;
  std::uintptr_t end;
  bool overlaps_itself;  // As an expanded tensor does.
};

// Empty `strides` are row-major. None is negative.
GradientSpan SpanOf(GradientId id, const void* data, DType dtype,
                    std::span<const std::int64_t> shape, const Dims& strides);

// The gradients to copy, so that no two of the others overlap.
std::vector<GradientId> FindOverlapping(std::vector<GradientSpan> spans);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_OVERLAP_H_
