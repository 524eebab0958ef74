#include "client/reduce/aliasing.h"

#include <algorithm>

#include "client/reduce/tensors.h"

namespace gradsync::internal {

GradientSpan SpanOf(GradientId id, const void* data, DType dtype,
                    std::span<const std::int64_t> shape, const Dims& strides) {
  const std::int64_t count = ElementCount(shape);
  std::int64_t extent = count;
  if (count > 0 && !strides.empty()) {
    extent = 1;
    for (std::size_t dim = 0; dim < shape.size(); ++dim) extent += (shape[dim] - 1) * strides[dim];
  }
  const auto begin = reinterpret_cast<std::uintptr_t>(data);
  return {id, begin, begin + (extent * SizeOf(dtype)), extent < count};
}

void AddSpans(std::size_t position, const v1::Parameters& parameters, const BackwardState& backward,
              std::vector<GradientSpan>& spans) {
  for (std::size_t index = 0; index < backward.size(); ++index) {
    const Gradient& gradient = backward.gradient(index);
    if (gradient.form != Gradient::Form::kDense) continue;
    const v1::TensorSpec& spec = parameters.specs(static_cast<int>(index));
    spans.push_back(SpanOf({position, index}, gradient.memory.data, DTypeOf(spec),
                           SizesOf(spec.shape()), gradient.memory.strides));
  }
}

std::vector<GradientId> FindAliased(std::vector<GradientSpan> spans) {
  std::ranges::sort(spans, {}, &GradientSpan::begin);
  std::vector<GradientId> aliased;
  std::uintptr_t end_of_kept = 0;
  for (const GradientSpan& span : spans) {
    if (span.begin == span.end) continue;
    if (span.begin < end_of_kept || span.overlaps_itself) {
      aliased.push_back(span.id);
    } else {
      end_of_kept = span.end;
    }
  }
  return aliased;
}

}  // namespace gradsync::internal
