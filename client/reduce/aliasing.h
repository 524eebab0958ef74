// Finds gradients that share memory. Autograd can give two parameters views of one tensor, and
// their averages can differ, so all but one of them must be copied before any is overwritten.
#ifndef GRADSYNC_CLIENT_REDUCE_ALIASING_H_
#define GRADSYNC_CLIENT_REDUCE_ALIASING_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "client/reduce/backward_state.h"
#include "gradsync/tensor.h"
#include "gradsync/v1/model.pb.h"

namespace gradsync::internal {

// The position of a parameter set among those of one backward, and a parameter's index in it.
using GradientId = std::pair<std::size_t, std::size_t>;

// The bytes from a gradient's first element to the end of its last.
struct GradientSpan {
  GradientId id;
  std::uintptr_t begin;
  std::uintptr_t end;
  bool overlaps_itself;  // As an expanded tensor does.
};

// Empty `strides` are row-major. No stride may be negative.
GradientSpan SpanOf(GradientId id, const void* data, DType dtype,
                    std::span<const std::int64_t> shape, const Dims& strides);

// Appends the span of each dense gradient in `backward`. `position` is the parameter set's.
void AddSpans(std::size_t position, const v1::Parameters& parameters, const BackwardState& backward,
              std::vector<GradientSpan>& spans);

// The gradients that must be copied, so that no two of the remaining ones overlap.
std::vector<GradientId> FindAliased(std::vector<GradientSpan> spans);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_ALIASING_H_
