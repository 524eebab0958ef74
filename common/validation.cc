#include "common/validation.h"

#include <algorithm>
#include <vector>

#include "common/as_span.h"
#include "common/protocol.h"
#include "common/status_macros.h"
#include "common/tensors.h"
#include "common/text.h"

namespace gradsync {
namespace {

constexpr int kMaxDimensions = 64;

absl::Status ValidateSpec(const v1::TensorSpec& spec) {
  if (spec.name().empty()) return Malformed("the name is empty");
  GRADSYNC_RETURN_IF_ERROR(ValidateName("the name", spec.name()));
  GRADSYNC_RETURN_IF_ERROR(ValidateTensor(spec.dtype(), spec.shape()));
  const int dimensions = spec.shape().sizes_size();
  if (!spec.dim_order().empty() && spec.dim_order_size() != dimensions) {
    return Malformed("dim_order has ", spec.dim_order_size(), " entries for ",
                     Count(dimensions, "dimension"));
  }
  return ValidateDistinct("dim_order", AsSpan(spec.dim_order()), dimensions);
}

}  // namespace

absl::Status ValidateName(const char* what, const std::string& name) {
  if (name.size() <= kMaxNameBytes) return absl::OkStatus();
  return Malformed(what, " is longer than ", kMaxNameBytes, " bytes");
}

// Checks that `values` are distinct, and below `limit`.
absl::Status ValidateDistinct(const char* what, std::span<const std::uint32_t> values,
                              std::size_t limit) {
  std::vector<std::uint32_t> sorted(values.begin(), values.end());
  std::ranges::sort(sorted);
  if (!sorted.empty() && sorted.back() >= limit) {
    return Malformed(what, " holds ", sorted.back(), ", which is not below ", limit);
  }
  if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end()) {
    return Malformed(what, " holds ", *twice, " twice");
  }
  return absl::OkStatus();
}

absl::Status ValidateTensor(v1::DataType dtype, const v1::Shape& shape) {
  if (dtype == v1::DATA_TYPE_UNSPECIFIED || !v1::DataType_IsValid(dtype)) {
    return Malformed("dtype ", dtype, " is unknown");
  }
  if (shape.sizes_size() > kMaxDimensions) {
    return Malformed("the shape has more than ", kMaxDimensions, " dimensions");
  }
  std::uint64_t elements = 1;
  for (const std::int64_t size : shape.sizes()) {
    if (size < 0) return Malformed("the shape has the negative size ", size);
    // Count an empty dimension as 1. A zero would hide that the product of the other sizes
    // overflows, as the tensor's strides then would.
    const std::uint64_t factor = std::max<std::uint64_t>(size, 1);
    if (factor > kMaxElements / elements) return Malformed("the shape is too large");
    elements *= factor;
  }
  return absl::OkStatus();
}

absl::Status ValidateSpecs(const char* what, const Specs& specs) {
  if (specs.size() > kMaxParameters) {
    return Malformed("the set has ", Count(specs.size(), what), "; the limit is ", kMaxParameters);
  }
  std::uint64_t elements = 0;
  const std::string* previous = nullptr;
  for (const v1::TensorSpec& spec : specs) {
    if (const absl::Status status = ValidateSpec(spec); !status.ok()) {
      return Malformed(what, " ", Quote(spec.name()), ": ", status.message());
    }
    if (previous != nullptr && *previous >= spec.name()) {
      return Malformed(what, " ", Quote(spec.name()),
                       *previous == spec.name() ? " is declared twice" : " is not sorted by name");
    }
    previous = &spec.name();
    elements += ElementCount(spec.shape());
    if (elements > kMaxElements) return Malformed("the ", what, "s together are too large");
  }
  return absl::OkStatus();
}

absl::Status ValidateParameters(const v1::Parameters& parameters) {
  if (parameters.backend() == v1::BACKEND_UNSPECIFIED ||
      !v1::Backend_IsValid(parameters.backend())) {
    return Malformed("the parameters' backend is missing or unknown");
  }
  GRADSYNC_RETURN_IF_ERROR(ValidateName("the hook's name", parameters.averaging().hook()));
  if (const v1::DataType wire_dtype = parameters.averaging().wire_dtype();
      wire_dtype != v1::DATA_TYPE_UNSPECIFIED && wire_dtype != v1::DATA_TYPE_FLOAT16 &&
      wire_dtype != v1::DATA_TYPE_BFLOAT16) {
    return Malformed("the dtype on the wire is neither float16 nor bfloat16");
  }
  return ValidateSpecs("parameter", parameters.specs());
}

absl::Status ValidatePlan(const v1::Plan& plan, const Specs& specs) {
  std::vector<std::uint32_t> planned;
  for (const v1::Bucket& bucket : plan.buckets()) {
    if (bucket.parameters().empty() || bucket.launch() == v1::LAUNCH_UNSPECIFIED ||
        !v1::Launch_IsValid(bucket.launch())) {
      return Malformed("a bucket of the plan is empty, or has no known launch");
    }
    planned.insert(planned.end(), bucket.parameters().begin(), bucket.parameters().end());
  }
  if (std::ssize(planned) != specs.size() ||
      !std::ranges::is_sorted(plan.buckets(), {}, &v1::Bucket::launch)) {
    return Malformed("the plan does not hold each parameter once, in launch order");
  }
  return ValidateDistinct("the plan", planned, specs.size());
}

}  // namespace gradsync
