// Copies tensors in host memory to and from a transfer's flat array.
#ifndef GRADSYNC_CLIENT_TRANSPORT_HOST_PACK_H_
#define GRADSYNC_CLIENT_TRANSPORT_HOST_PACK_H_

#include <cstdint>
#include <span>

#include "client/transport/layout.h"
#include "gradsync/dtype.h"

namespace gradsync::internal {

// Both touch only the parts of `flat` that the segments cover. A scale of 1 copies bits,
// unless there is a `mark` for the sources' alarms.
void PackOnHost(DType dtype, std::span<const Segment> sources, double scale, void* flat,
                std::uint32_t mark = 0);
void UnpackOnHost(DType dtype, const void* flat, double scale,
                  std::span<const Segment> destinations);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_HOST_PACK_H_
