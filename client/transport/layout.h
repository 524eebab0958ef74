// Describes a tensor to a transport: where its elements lie in memory, and where they go in a
// transfer's flat array. Plain data that owns nothing.
#ifndef GRADSYNC_CLIENT_TRANSPORT_LAYOUT_H_
#define GRADSYNC_CLIENT_TRANSPORT_LAYOUT_H_

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"

namespace gradsync::internal {

// The sizes and strides of a tensor. Its elements are packed in row-major order of `sizes`.
struct Layout {
  static constexpr int kMaxDims = 12;

  int dims = 0;  // Zero means that the tensor is contiguous, and the arrays are unused.
  // NOLINTBEGIN(modernize-avoid-c-arrays): read by device code.
  std::int64_t sizes[kMaxDims] = {};
  std::int64_t strides[kMaxDims] = {};  // In elements; may be zero or negative.
  // NOLINTEND(modernize-avoid-c-arrays)
};

// Builds the simplest Layout for a tensor with PyTorch's `sizes` and `strides`, which must have
// equal lengths. Drops dimensions of size 1, and merges adjacent dimensions that are contiguous
// with each other. Fails with UNIMPLEMENTED if more than kMaxDims remain.
absl::StatusOr<Layout> MakeLayout(std::span<const std::int64_t> sizes,
                                  std::span<const std::int64_t> strides);

// Whether two elements might have the same address, as in the result of Tensor.expand(). The test
// is conservative: false is certain, but true is not.
bool MayOverlapItself(const Layout& layout);

// One tensor, and the range of the flat array that it is packed into or unpacked from. `offset` and
// `count` are in elements of the transfer's dtype.
struct Segment {
  // The tensor's first element. If null, a source packs as zeros and a destination is skipped.
  void* data = nullptr;
  std::int64_t offset = 0;
  std::int64_t count = 0;  // May be zero.
  Layout layout = {};
  // Optional, for a source: one flag from Transport::NewNonFiniteFlags(). If the tensor holds NaN
  // or infinity, packing stores Transfer::mark in the flag, unless the flag is already non-zero.
  std::uint32_t* non_finite_flag = nullptr;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_LAYOUT_H_
