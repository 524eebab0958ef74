#include "client/reduce/tensors.h"

#include <algorithm>
#include <cstddef>
#include <functional>
#include <numeric>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/base/utf8.h"
#include "common/protocol.h"
#include "common/status_macros.h"
#include "common/text.h"

namespace gradsync::internal {
namespace {

constexpr int kAlignmentBytes = 16;
constexpr std::int64_t kMaxBytes = std::int64_t{1} << 48;

Dims RowMajor(std::span<const std::int64_t> shape) {
  Dims strides(shape.size());
  std::int64_t stride = 1;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = stride;
    stride *= shape[dim];
  }
  return strides;
}

Dims StridesOf(const TensorView& view) {
  return view.strides.empty() ? RowMajor(view.shape) : view.strides;
}

// The view's dimensions from the outermost in memory to the innermost. Empty for row-major.
std::vector<std::uint32_t> DimOrder(const TensorView& view) {
  std::vector<std::uint32_t> order(view.strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](auto dim) { return view.strides[dim]; });
  if (std::ranges::is_sorted(order)) order.clear();
  return order;
}

}  // namespace

std::int64_t ElementCount(std::span<const std::int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

std::int64_t ByteCount(const TensorView& view) {
  return ElementCount(view.shape) * SizeOf(view.dtype);
}

std::int64_t Aligned(std::int64_t offset, int element_bytes) {
  const std::int64_t unit = kAlignmentBytes / element_bytes;
  return (offset + unit - 1) / unit * unit;
}

absl::Status Validate(const TensorView& view, std::string_view what) {
  const auto invalid = [&](const auto&... why) {
    return absl::InvalidArgumentError(absl::StrCat(std::string(what), " ", why...));
  };
  std::int64_t bytes = SizeOf(view.dtype);
  if (bytes == 0) return invalid("has an unknown dtype");
  for (const std::int64_t size : view.shape) {
    if (size < 0 || size > kMaxBytes / bytes) {
      return invalid("has the impossible shape [", absl::StrJoin(view.shape, ", "), "]");
    }
    bytes *= std::max<std::int64_t>(size, 1);
  }
  if (!view.strides.empty() && view.strides.size() != view.shape.size()) {
    return invalid("has ", view.shape.size(), " dimensions but ", view.strides.size(), " strides");
  }
  if (view.data == nullptr && ByteCount(view) > 0) return invalid("has elements but no memory");
  if (const auto segment = ByteSegment(view); !segment.ok()) {
    return invalid("has an unsupported layout: ", segment.status().message());
  }
  return absl::OkStatus();
}

absl::StatusOr<Specs> Describe(std::span<const NamedTensor> tensors) {
  Specs specs;
  for (const auto& [given_name, view] : tensors) {
    const std::string quoted = absl::StrCat("\"", AsUtf8(given_name), "\"");
    if (given_name.empty() || AsUtf8(given_name) != given_name) {
      return absl::InvalidArgumentError(
          absl::StrCat("a tensor's name must be UTF-8 and not empty, unlike ", quoted));
    }
    if (given_name.size() > kMaxNameBytes) {
      return absl::InvalidArgumentError(absl::StrCat("the name ", Quote(given_name), " has ",
                                                     given_name.size(), " bytes; the limit is ",
                                                     kMaxNameBytes));
    }
    if (!specs.empty() && specs.rbegin()->name() >= given_name) {
      return absl::InvalidArgumentError(absl::StrCat("two tensors are named ", quoted));
    }
    GRADSYNC_RETURN_IF_ERROR(Validate(view, quoted));
    v1::TensorSpec& spec = *specs.Add();
    spec.set_name(given_name);
    spec.set_dtype(static_cast<v1::DataType>(view.dtype));
    spec.mutable_shape()->mutable_sizes()->Add(view.shape.begin(), view.shape.end());
    for (const std::uint32_t dim : DimOrder(view)) spec.add_dim_order(dim);
  }
  return specs;
}

std::vector<TensorView> ViewsOf(std::span<const NamedTensor> tensors) {
  std::vector<TensorView> views;
  views.reserve(tensors.size());
  for (const NamedTensor& named : tensors) views.push_back(named.tensor);
  return views;
}

bool SameSpec(const v1::TensorSpec& a, const v1::TensorSpec& b) {
  return a.name() == b.name() && a.dtype() == b.dtype() &&
         std::ranges::equal(SizesOf(a.shape()), SizesOf(b.shape()));
}

bool SameSpecs(const Specs& a, const Specs& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), SameSpec);
}

std::string Digest(const Specs& specs) {
  std::string text;
  for (const v1::TensorSpec& spec : specs) {
    absl::StrAppend(&text, spec.name(), ":", spec.dtype(), "[",
                    absl::StrJoin(spec.shape().sizes(), ","), "]");
  }
  return absl::StrCat(std::hash<std::string>()(text));
}

absl::StatusOr<Segment> ElementSegment(const TensorView& view) {
  GRADSYNC_ASSIGN_OR_RETURN(const Layout layout, MakeLayout(view.shape, StridesOf(view)));
  return Segment{.data = view.data, .count = ElementCount(view.shape), .layout = layout};
}

absl::StatusOr<Segment> ByteSegment(const TensorView& view) {
  const int size = SizeOf(view.dtype);
  TensorView bytes{view.data, DType::kUInt8, view.shape, StridesOf(view)};
  for (std::int64_t& stride : bytes.strides) stride *= size;
  bytes.shape.push_back(size);
  bytes.strides.push_back(1);
  return ElementSegment(bytes);
}

Dims PackedStrides(const v1::TensorSpec& spec) {
  const int dims = spec.shape().sizes_size();
  Dims strides(dims);
  std::int64_t stride = 1;
  for (int depth = dims - 1; depth >= 0; --depth) {
    const int dim = spec.dim_order().empty() ? depth : static_cast<int>(spec.dim_order(depth));
    strides[dim] = stride;
    stride *= std::max<std::int64_t>(spec.shape().sizes(dim), 1);
  }
  return strides;
}

absl::StatusOr<Layout> PackingLayout(const v1::TensorSpec& spec, const Dims& strides) {
  const std::span<const std::int64_t> shape = SizesOf(spec.shape());
  if (spec.dim_order().empty()) return strides.empty() ? Layout{} : MakeLayout(shape, strides);
  const Dims given = strides.empty() ? RowMajor(shape) : strides;
  Dims ordered_shape;
  Dims ordered_strides;
  for (const std::uint32_t dim : spec.dim_order()) {
    ordered_shape.push_back(shape[dim]);
    ordered_strides.push_back(given[dim]);
  }
  return MakeLayout(ordered_shape, ordered_strides);
}

}  // namespace gradsync::internal
