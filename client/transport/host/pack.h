// Packs tensors in host memory into a transfer's flat array, and unpacks them from it.
#ifndef GRADSYNC_CLIENT_TRANSPORT_HOST_PACK_H_
#define GRADSYNC_CLIENT_TRANSPORT_HOST_PACK_H_

#include <cstdint>
#include <limits>
#include <span>

#include "client/transport/layout.h"
#include "gradsync/dtype.h"

namespace gradsync::internal {

// The range of a flat array's elements that a call handles. The default is the whole array. The
// call's `flat` argument points to element `begin`, so the rest of the array need not exist.
struct Window {
  std::int64_t begin = 0;
  std::int64_t end = std::numeric_limits<std::int64_t>::max();
  bool narrowed = false;  // See Transfer::narrowed.
};

// PackOnHost() stores `sources` times `scale` in `flat`, and UnpackOnHost() stores `flat` times
// `scale` in `destinations`. Both touch only the parts of `flat` that the segments cover.
//
// If `mark` is not zero, packing also stores it in the non-finite flag of each source that holds
// NaN or infinity. With a scale of 1, no mark and no narrowing, the bits are copied unchanged.
void PackOnHost(DType dtype, std::span<const Segment> sources, double scale, void* flat,
                std::uint32_t mark = 0, const Window& window = {});
void UnpackOnHost(DType dtype, const void* flat, double scale,
                  std::span<const Segment> destinations, const Window& window = {});

// Adds `sources` times `scale` to the partial sums in `flat`, and stores the totals in both `flat`
// and `destinations`. `mark` works as in PackOnHost().
//
// Everything is float32, and each destination has the same offset and count as its source. A
// contiguous tensor that is both source and destination is handled in a single pass. Other tensors
// go through `scratch`, which must be as long as the window.
void FusedSumOnHost(std::span<const Segment> sources, std::span<const Segment> destinations,
                    double scale, void* flat, void* scratch, std::uint32_t mark,
                    const Window& window);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_HOST_PACK_H_
