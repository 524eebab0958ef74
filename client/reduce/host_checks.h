// Reads tensors in host memory for the diagnoses that packing does not provide.
#ifndef GRADSYNC_CLIENT_REDUCE_HOST_CHECKS_H_
#define GRADSYNC_CLIENT_REDUCE_HOST_CHECKS_H_

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "client/reduce/gradient.h"
#include "gradsync/v1/model.pb.h"
#include "gradsync/v1/observation.pb.h"

namespace gradsync::internal {

// Whether the rank's dense gradient, or its sparse rows, hold neither NaN nor infinity.
bool IsDenseFinite(const v1::TensorSpec& parameter, const GradientMemory& gradient);
bool AreRowsFinite(const v1::TensorSpec& parameter, const SparseRows& rows);

// The fingerprint of a model's `values` after `steps` steps. Replicas that have drifted apart have
// different fingerprints.
absl::StatusOr<v1::Fingerprint> FingerprintOf(std::span<const NamedTensor> values,
                                              std::uint64_t steps);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_HOST_CHECKS_H_
