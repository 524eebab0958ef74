// From the caller's views to the protocol's specs and the transports' segments.
#ifndef GRADSYNC_CLIENT_REDUCE_TENSORS_H_
#define GRADSYNC_CLIENT_REDUCE_TENSORS_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/transport/layout.h"
#include "gradsync/tensor.h"
#include "gradsync/v1/model.pb.h"

namespace gradsync::internal {

using Specs = google::protobuf::RepeatedPtrField<v1::TensorSpec>;

std::int64_t ElementCount(std::span<const std::int64_t> shape);
std::int64_t ByteCount(const TensorView& view);

inline std::span<const std::int64_t> SizesOf(const v1::Shape& shape) {
  return {shape.sizes().data(), static_cast<std::size_t>(shape.sizes_size())};
}

inline DType DTypeOf(const v1::TensorSpec& spec) { return static_cast<DType>(spec.dtype()); }

// Rounds an offset, in elements of `element_bytes`, up to where wide accesses are aligned.
std::int64_t Aligned(std::int64_t offset, int element_bytes);

// INVALID_ARGUMENT, naming `what`, unless the other functions here can take `view`.
absl::Status Validate(const TensorView& view, std::string_view what);

// INVALID_ARGUMENT unless the tensors are valid, and sorted by names that differ.
absl::StatusOr<Specs> Describe(std::span<const NamedTensor> tensors);

// Compares names, dtypes and shapes.
bool SameSpecs(const Specs& a, const Specs& b);

// A few bytes that tell apart what SameSpecs() does.
std::string Digest(const Specs& specs);

// The view's elements in row-major order, at offset zero.
absl::StatusOr<Segment> ElementSegment(const TensorView& view);

// The same, counted in bytes.
absl::StatusOr<Segment> ByteSegment(const TensorView& view);

// The strides of a dense tensor of the spec's shape and `dim_order`.
Dims PackedStrides(const v1::TensorSpec& spec);

// Visits a tensor of the spec's shape in the spec's `dim_order`, as all members do, whatever their
// own strides. Empty `strides` are row-major.
absl::StatusOr<Layout> PackingLayout(const v1::TensorSpec& spec, const Dims& strides);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_TENSORS_H_
