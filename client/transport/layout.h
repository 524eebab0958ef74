// How a tensor's elements are found in memory. Plain data, shared with the CUDA kernels.
#ifndef GRADSYNC_CLIENT_TRANSPORT_LAYOUT_H_
#define GRADSYNC_CLIENT_TRANSPORT_LAYOUT_H_

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"

namespace gradsync::internal {

// Visits a tensor's elements in row-major order of `sizes`. The default is contiguous.
struct Layout {
  static constexpr int kMaxDims = 12;

  int dims = 0;  // Zero: contiguous.
  // NOLINTBEGIN(modernize-avoid-c-arrays): read by device code.
  std::int64_t sizes[kMaxDims] = {};
  std::int64_t strides[kMaxDims] = {};  // In elements; may be zero or negative.
  // NOLINTEND(modernize-avoid-c-arrays)
};

// Drops dimensions of size 1 and merges neighbours that are contiguous with each other. Fails with
// UNIMPLEMENTED if more than kMaxDims remain. The spans have equal lengths.
absl::StatusOr<Layout> MakeLayout(std::span<const std::int64_t> sizes,
                                  std::span<const std::int64_t> strides);

// False only if each element is certain to have memory of its own.
bool MayOverlapItself(const Layout& layout);

// A tensor and its place in a transfer. Units are elements of the transfer's dtype.
struct Segment {
  void* data = nullptr;  // Null: packs as zeros, and is not unpacked.
  std::int64_t offset = 0;
  std::int64_t count = 0;  // May be zero.
  Layout layout = {};
  // Of a source, one of the transport's alarms. If an element is NaN or infinite, packing stores
  // the transfer's `mark` there, unless it holds another.
  std::uint32_t* alarm = nullptr;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_LAYOUT_H_
