#include "client/transport/gpu/kernel_table.h"

#include <array>
#include <bit>

#include "client/transport/support/scaling.h"

namespace gradsync::internal {
namespace {

template <typename T>
void AppendWords(const T& value, std::vector<std::int64_t>& words) {
  using Words = std::array<std::int64_t, sizeof(T) / sizeof(std::int64_t)>;
  for (const std::int64_t word : std::bit_cast<Words>(value)) words.push_back(word);
}

}  // namespace

KernelTable KernelTable::Build(CopyDirection direction, DType dtype,
                               std::span<const Segment> segments) {
  const int parts = ScalarsPerElement(dtype);
  KernelTable table;
  std::vector<KernelDim> dims;
  for (const Segment& segment : segments) {
    if (segment.count == 0) continue;
    if (segment.data == nullptr && direction == CopyDirection::kUnpack) continue;
    const std::int64_t first_dim = std::ssize(dims);
    if (segment.data != nullptr && segment.layout.dims > 0) {
      if (parts > 1) dims.push_back({parts, 1});
      for (int dim = segment.layout.dims - 1; dim >= 0; --dim) {
        dims.push_back({segment.layout.sizes[dim], segment.layout.strides[dim] * parts});
      }
    }
    AppendWords(KernelSegment{.data = segment.data,
                              .offset = segment.offset * parts,
                              .count = segment.count * parts,
                              .first_tile = table.tiles,
                              .dims = std::ssize(dims) - first_dim,
                              .first_dim = first_dim,
                              .non_finite_flag = segment.non_finite_flag},
                table.words);
    ++table.segment_count;
    table.tiles += ((segment.count * SizeOf(dtype)) + kTileBytes - 1) / kTileBytes;
  }
  for (const KernelDim& dim : dims) AppendWords(dim, table.words);
  return table;
}

KernelArguments KernelTable::Arguments(const void* copy, void* flat) const {
  const auto* const segments = static_cast<const KernelSegment*>(copy);
  return {.segments = segments,
          .segment_count = segment_count,
          .dims = reinterpret_cast<const KernelDim*>(segments + segment_count),
          .flat = flat};
}

}  // namespace gradsync::internal
