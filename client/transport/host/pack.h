// Copies tensors in host memory to and from a transfer's flat array.
#ifndef GRADSYNC_CLIENT_TRANSPORT_HOST_PACK_H_
#define GRADSYNC_CLIENT_TRANSPORT_HOST_PACK_H_

#include <cstdint>
#include <limits>
#include <span>

#include "client/transport/layout.h"
#include "gradsync/dtype.h"

namespace gradsync::internal {

// The part of a flat array to copy, and how.
struct Window {
  std::int64_t begin = 0;  // The element that `flat` points to.
  std::int64_t end = std::numeric_limits<std::int64_t>::max();
  bool narrowed = false;  // As in Transfer.
};

// Both touch only the parts of `flat` that the segments cover. A scale of 1 copies bits,
// unless there is a `mark` for the sources' alarms.
void PackOnHost(DType dtype, std::span<const Segment> sources, double scale, void* flat,
                std::uint32_t mark = 0, const Window& window = {});
void UnpackOnHost(DType dtype, const void* flat, double scale,
                  std::span<const Segment> destinations, const Window& window = {});

// Packs `sources`, adds them to `flat`, and unpacks that into `destinations`, which have the same
// places. All are float32. A contiguous tensor that is both takes one pass; others need `scratch`,
// which is as long as `flat`.
void FoldOnHost(std::span<const Segment> sources, std::span<const Segment> destinations,
                double scale, void* flat, void* scratch, std::uint32_t mark, const Window& window);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_HOST_PACK_H_
