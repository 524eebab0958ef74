// Converts the caller's TensorViews into TensorSpecs, which describe tensors to the coordinator,
// and into Segments, which tell a transport where their elements lie.
#ifndef GRADSYNC_CLIENT_REDUCE_TENSORS_H_
#define GRADSYNC_CLIENT_REDUCE_TENSORS_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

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

// Rounds an offset, in elements of `element_bytes`, up to a multiple of 16 bytes. Vector loads and
// stores need that alignment.
std::int64_t Aligned(std::int64_t offset, int element_bytes);

// Checks a view's dtype, shape, strides and address. The error is INVALID_ARGUMENT, and names the
// tensor as `what`. The other functions here need a valid view.
absl::Status Validate(const TensorView& view, std::string_view what);

// Fails with INVALID_ARGUMENT unless the tensors are valid, and are sorted by names that differ.
absl::StatusOr<Specs> Describe(std::span<const NamedTensor> tensors);

std::vector<TensorView> ViewsOf(std::span<const NamedTensor> tensors);

// These compare names, dtypes and shapes, but not `dim_order`, which may differ between ranks.
bool SameSpec(const v1::TensorSpec& a, const v1::TensorSpec& b);
bool SameSpecs(const Specs& a, const Specs& b);

// A short hash of what SameSpecs() compares, for ranks to exchange in place of the whole list.
std::string Digest(const Specs& specs);

// A segment at offset zero that visits the view's elements in row-major order.
absl::StatusOr<Segment> ElementSegment(const TensorView& view);

// As ElementSegment(), but with each byte as an element, for transfers that only copy.
absl::StatusOr<Segment> ByteSegment(const TensorView& view);

// The strides of a dense tensor of the spec's shape and `dim_order`.
Dims PackedStrides(const v1::TensorSpec& spec);

// The order in which a gradient with these `strides` is packed. It follows the spec's `dim_order`,
// so that all members pack alike whatever their own strides. Empty `strides` are row-major.
absl::StatusOr<Layout> PackingLayout(const v1::TensorSpec& spec, const Dims& strides);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_TENSORS_H_
