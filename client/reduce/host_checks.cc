#include "client/reduce/host_checks.h"

#include "client/reduce/tensors.h"
#include "client/transport/host/fingerprint.h"
#include "common/status_macros.h"

namespace gradsync::internal {

bool IsDenseFinite(const v1::TensorSpec& parameter, const GradientMemory& gradient) {
  const absl::StatusOr<Layout> layout = PackingLayout(parameter, gradient.strides);
  if (gradient.data == nullptr || !layout.ok()) return true;
  const std::int64_t count = ElementCount(SizesOf(parameter.shape()));
  return IsFiniteOnHost(DTypeOf(parameter),
                        {.data = gradient.data, .count = count, .layout = *layout});
}

bool AreRowsFinite(const v1::TensorSpec& parameter, const SparseRows& rows) {
  const std::int64_t per_row = ElementCount(SizesOf(parameter.shape()).subspan(rows.sparse_dims));
  return IsFiniteOnHost(DTypeOf(parameter), {.data = rows.values, .count = rows.count * per_row});
}

absl::StatusOr<v1::Fingerprint> FingerprintOf(std::span<const NamedTensor> values,
                                              std::uint64_t steps) {
  v1::Fingerprint fingerprint;
  fingerprint.set_steps(steps);
  for (const NamedTensor& value : values) {
    GRADSYNC_ASSIGN_OR_RETURN(const Segment segment, ElementSegment(value.tensor));
    const auto [projection, norm] = FingerprintOnHost(value.tensor.dtype, segment);
    fingerprint.add_projections(projection);
    fingerprint.add_norms(norm);
  }
  return fingerprint;
}

}  // namespace gradsync::internal
