// Walks a tensor in host memory.
#ifndef GRADSYNC_CLIENT_TRANSPORT_HOST_ROWS_H_
#define GRADSYNC_CLIENT_TRANSPORT_HOST_ROWS_H_

#include <array>
#include <cstdint>

#include "client/transport/layout.h"

namespace gradsync::internal {

// A stretch along a tensor's innermost dimension, in elements.
struct Row {
  std::int64_t in_tensor;
  std::int64_t in_flat;
  std::int64_t count;
  std::int64_t stride;
};

template <typename Visitor>
void ForEachRow(const Segment& segment, const Visitor& visit) {
  const Layout& layout = segment.layout;
  if (layout.dims == 0) return visit(Row{0, segment.offset, segment.count, 1});
  const int inner = layout.dims - 1;
  std::array<std::int64_t, Layout::kMaxDims> index = {};
  for (Row row{0, segment.offset, layout.sizes[inner], layout.strides[inner]};
       row.in_flat < segment.offset + segment.count; row.in_flat += row.count) {
    visit(row);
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
