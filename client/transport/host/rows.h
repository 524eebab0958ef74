// Iterates over a strided tensor in host memory, one run of its innermost dimension at a time.
#ifndef GRADSYNC_CLIENT_TRANSPORT_HOST_ROWS_H_
#define GRADSYNC_CLIENT_TRANSPORT_HOST_ROWS_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "client/transport/layout.h"

namespace gradsync::internal {

// Consecutive elements along a tensor's innermost dimension. All fields count elements.
struct Row {
  std::int64_t in_tensor;  // The offset of the first element from the tensor's data.
  std::int64_t in_flat;    // The offset of the first element in the flat array.
  std::int64_t count;
  std::int64_t stride;  // From one element to the next in the tensor.
};

// Calls `visit(row)` for the rows that cover elements `begin` to `end` (exclusive) of the flat
// array, in order. That range must lie within `segment`.
template <typename Visitor>
void ForEachRow(const Segment& segment, std::int64_t begin, std::int64_t end,
                const Visitor& visit) {
  const Layout& layout = segment.layout;
  if (layout.dims == 0) return visit(Row{begin - segment.offset, begin, end - begin, 1});
  const int inner = layout.dims - 1;
  std::array<std::int64_t, Layout::kMaxDims> index = {};
  Row row{0, begin, 0, layout.strides[inner]};
  for (std::int64_t dim = inner, rest = begin - segment.offset; dim >= 0; --dim) {
    index[dim] = rest % layout.sizes[dim];
    rest /= layout.sizes[dim];
    row.in_tensor += index[dim] * layout.strides[dim];
  }
  for (; row.in_flat < end; row.in_flat += row.count) {
    row.count = std::min(layout.sizes[inner] - index[inner], end - row.in_flat);
    visit(row);
    row.in_tensor -= std::exchange(index[inner], 0) * row.stride;
    for (int dim = inner - 1; dim >= 0; --dim) {
      row.in_tensor += layout.strides[dim];
      if (++index[dim] < layout.sizes[dim]) break;
      row.in_tensor -= layout.sizes[dim] * layout.strides[dim];
      index[dim] = 0;
    }
  }
}

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_HOST_ROWS_H_
