// Sizes and descriptions of declared tensors. The arguments must have passed validation, which
// rules out unknown dtypes and sizes that overflow.
#ifndef GRADSYNC_COMMON_TENSORS_H_
#define GRADSYNC_COMMON_TENSORS_H_

#include <algorithm>
#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/bitmap.h"
#include "gradsync/dtype.h"
#include "gradsync/v1/model.pb.h"

namespace gradsync {

inline DType ToDType(v1::DataType dtype) { return static_cast<DType>(dtype); }

inline std::uint64_t ElementCount(const v1::Shape& shape) {
  std::uint64_t count = 1;
  for (const std::int64_t size : shape.sizes()) count *= static_cast<std::uint64_t>(size);
  return count;
}

inline std::uint64_t ByteSize(const v1::TensorSpec& spec) {
  return ElementCount(spec.shape()) * static_cast<std::uint64_t>(SizeOf(ToDType(spec.dtype())));
}

// The bitmap of the parameters whose dtype can have a gradient.
inline std::string DifferentiableBitmap(const v1::Parameters& parameters) {
  std::string bitmap;
  for (int index = 0; index < parameters.specs_size(); ++index) {
    if (IsDifferentiable(ToDType(parameters.specs(index).dtype()))) SetBit(bitmap, index);
  }
  return bitmap;
}

// The bitmap of the parameters in the eager and held buckets of `plan`.
inline std::string LaunchedBitmap(const v1::Plan& plan) {
  std::string bitmap;
  for (const v1::Bucket& bucket : plan.buckets()) {
    if (bucket.launch() == v1::LAUNCH_DEFERRED) break;
    for (const std::uint32_t index : bucket.parameters()) SetBit(bitmap, index);
  }
  return bitmap;
}

// Whether two ranks that declare `a` and `b` mean the same tensor. Memory layouts may differ.
inline bool SameTensor(const v1::TensorSpec& a, const v1::TensorSpec& b) {
  return a.name() == b.name() && a.dtype() == b.dtype() &&
         std::ranges::equal(a.shape().sizes(), b.shape().sizes());
}

// Such as "float32 [7, 8]".
inline std::string DescribeTensor(v1::DataType dtype, const v1::Shape& shape) {
  return absl::StrCat(std::string(NameOf(ToDType(dtype))), " [", absl::StrJoin(shape.sizes(), ", "),
                      "]");
}

// Where tensors of this backend live, such as "on the CPU".
inline const char* DescribeBackend(v1::Backend backend) {
  switch (backend) {
    case v1::BACKEND_CPU:
      return "on the CPU";
    case v1::BACKEND_NCCL:
      return "on a GPU, moved by NCCL";
    case v1::BACKEND_STAGED:
      return "on a GPU, staged through the host";
    default:
      return "on no stated device";
  }
}

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_TENSORS_H_
