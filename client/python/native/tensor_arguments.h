// How Python passes tensors to the native module: as tuples of plain numbers, so that nothing here
// links libtorch.
#ifndef GRADSYNC_CLIENT_PYTHON_NATIVE_TENSOR_ARGUMENTS_H_
#define GRADSYNC_CLIENT_PYTHON_NATIVE_TENSOR_ARGUMENTS_H_

#include <nanobind/stl/tuple.h>

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "client/python/native/bindings.h"
#include "gradsync/tensor.h"

namespace nanobind::detail {
template <>
struct type_caster<gradsync::Dims> : list_caster<gradsync::Dims, std::int64_t> {};
}  // namespace nanobind::detail

namespace gradsync::internal {

// A tensor's name, address, dtype, shape and strides.
using PyTensor = std::tuple<std::string, Address, DType, Dims, Dims>;

inline std::vector<NamedTensor> TensorsOf(const std::vector<PyTensor>& given) {
  std::vector<NamedTensor> tensors;
  tensors.reserve(given.size());
  for (const auto& [name, address, dtype, shape, strides] : given) {
    tensors.push_back({name, {Pointer(address), dtype, shape, strides}});
  }
  return tensors;
}

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_PYTHON_NATIVE_TENSOR_ARGUMENTS_H_
