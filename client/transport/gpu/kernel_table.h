// Encodes a transfer's segments as the table that the pack and unpack kernels read.
#ifndef GRADSYNC_CLIENT_TRANSPORT_GPU_KERNEL_TABLE_H_
#define GRADSYNC_CLIENT_TRANSPORT_GPU_KERNEL_TABLE_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "client/transport/gpu/kernel.h"
#include "client/transport/layout.h"
#include "gradsync/dtype.h"

namespace gradsync::internal {

struct KernelTable {
  // Leaves out the segments that need no work: empty ones, and destinations with null data.
  static KernelTable Build(CopyDirection direction, DType dtype, std::span<const Segment> segments);

  // Returns the arguments of a launch. `copy` is the device address of a copy of `words`.
  [[nodiscard]] KernelArguments Arguments(const void* copy, void* flat) const;

  std::vector<std::int64_t> words;  // All the KernelSegments, followed by all the KernelDims.
  std::int64_t segment_count = 0;
  std::int64_t tiles = 0;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_GPU_KERNEL_TABLE_H_
