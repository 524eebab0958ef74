// Describes segments to the pack and unpack kernels.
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
  // Leaves out the segments that need no work.
  static KernelTable Build(CopyDirection direction, DType dtype, std::span<const Segment> segments);

  // The arguments of a launch, given the device's `copy` of `words`.
  [[nodiscard]] KernelArguments Arguments(const void* copy, void* flat, const int* spoiled) const;

  std::vector<std::int64_t> words;  // The KernelSegments, then the KernelDims.
  std::int64_t segment_count = 0;
  std::int64_t tiles = 0;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_GPU_KERNEL_TABLE_H_
