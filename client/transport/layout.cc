#include "client/transport/layout.h"

#include <algorithm>
#include <cstddef>
#include <cstdlib>

#include "absl/strings/str_format.h"

namespace gradsync::internal {

absl::StatusOr<Layout> MakeLayout(std::span<const std::int64_t> sizes,
                                  std::span<const std::int64_t> strides) {
  if (std::find(sizes.begin(), sizes.end(), 0) != sizes.end()) return Layout{};
  Layout layout;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 1) continue;
    const int last = layout.dims - 1;
    if (last >= 0 && layout.strides[last] == sizes[dim] * strides[dim]) {
      layout.sizes[last] *= sizes[dim];
      layout.strides[last] = strides[dim];
      continue;
    }
    if (layout.dims == Layout::kMaxDims) {
      return absl::UnimplementedError(absl::StrFormat(
          "a tensor has more than %d dimensions that are not contiguous with each other",
          Layout::kMaxDims));
    }
    layout.sizes[layout.dims] = sizes[dim];
    layout.strides[layout.dims] = strides[dim];
    ++layout.dims;
  }
  if (layout.dims == 1 && layout.strides[0] == 1) return Layout{};
  return layout;
}

// A dimension cannot cause an overlap if its stride is longer than the whole span of the dimensions
// with smaller strides.
bool MayOverlapItself(const Layout& layout) {
  for (int dim = 0; dim < layout.dims; ++dim) {
    std::int64_t finer_span = 0;
    for (int other = 0; other < layout.dims; ++other) {
      if (other == dim || std::abs(layout.strides[other]) > std::abs(layout.strides[dim])) continue;
      finer_span += (layout.sizes[other] - 1) * std::abs(layout.strides[other]);
    }
    if (std::abs(layout.strides[dim]) <= finer_span) return true;
  }
  return false;
}

}  // namespace gradsync::internal
