// What a rank holds for one parameter in one step, as addresses of memory that the caller owns.
#ifndef GRADSYNC_CLIENT_REDUCE_GRADIENT_H_
#define GRADSYNC_CLIENT_REDUCE_GRADIENT_H_

#include <cstddef>
#include <cstdint>
#include <functional>

#include "gradsync/tensor.h"

namespace gradsync::internal {

// A dense gradient's memory. Null `data` is packed as zeros, and receives no result.
struct GradientMemory {
  void* data = nullptr;
  Dims strides = {};  // Empty for row-major.
};

// Gives the memory to read or write for the parameter with this index.
using GradientLocator = std::function<const GradientMemory&(std::size_t)>;

// What a GradientLocator returns for a parameter that has no memory.
inline const GradientMemory& NoMemory() {
  static const GradientMemory* const none = new GradientMemory;
  return *none;
}

// A sparse gradient in COO form. The arrays are row-major: int64 coordinates of the shape
// [count, sparse_dims], and values of the shape [count, ...].
struct SparseRows {
  std::int64_t count = 0;
  int sparse_dims = 0;
  void* coordinates = nullptr;
  void* values = nullptr;
  // These receive all members' rows, in member order and not yet divided. Null discards the rows.
  void* gathered_coordinates = nullptr;
  void* gathered_values = nullptr;
};

struct Gradient {
  enum class Form : std::uint8_t { kAbsent, kDense, kRows };

  Form form = Form::kAbsent;
  // With kDense, the gradient. With kAbsent, memory for the other ranks' average, or null.
  GradientMemory memory = {};
  SparseRows rows = {};  // With kRows.
  bool used = false;     // A backward has reached the parameter since the last step.
  bool frozen = false;   // The parameter does not require a gradient.
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_GRADIENT_H_
