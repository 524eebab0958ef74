// How a C++ trainer describes its tensors to gradsync.
#ifndef GRADSYNC_TENSOR_H_
#define GRADSYNC_TENSOR_H_

#include <cstdint>
#include <string>

#include "absl/container/inlined_vector.h"
#include "gradsync/dtype.h"

namespace gradsync {

using Dims = absl::InlinedVector<std::int64_t, 6>;

// Describes memory that the caller owns.
struct TensorView {
  void* data = nullptr;  // May be null only if there are no elements.
  DType dtype = DType::kFloat32;
  Dims shape = {};    // Empty for a 0-dim tensor.
  Dims strides = {};  // In elements; empty for row-major.
};

struct NamedTensor {
  std::string name;
  TensorView tensor;
};

// Where tensors live and what moves them. A group's members must choose the same.
enum class Backend : std::uint8_t {
  kCpu = 1,     // Host memory.
  kNccl = 2,    // GPU memory, moved by NCCL.
  kStaged = 3,  // GPU memory, staged through the host.
};

struct Placement {
  Backend backend = Backend::kCpu;
  int device = 0;  // CUDA ordinal.

  auto operator<=>(const Placement&) const = default;
};

// A cudaStream_t; null is the default stream. GPU tensors are read after the work already queued on
// it, and results are ready for the work queued next. Ignored for host memory.
using Stream = void*;

}  // namespace gradsync

#endif  // GRADSYNC_TENSOR_H_
