// Summaries of a tensor in host memory, for diagnostics: a fingerprint, which ranks compare to find
// replicas that have drifted apart, and a test for NaN and infinity.
#ifndef GRADSYNC_CLIENT_TRANSPORT_HOST_FINGERPRINT_H_
#define GRADSYNC_CLIENT_TRANSPORT_HOST_FINGERPRINT_H_

#include "client/transport/layout.h"
#include "gradsync/dtype.h"

namespace gradsync::internal {

// Equal tensors have equal fingerprints, whatever their strides, except for rounding.
struct TensorFingerprint {
  // The sum of the scalars, each multiplied by +1 or -1 according to its position. Unlike a plain
  // sum, this usually changes when values swap positions.
  double projection = 0;
  double norm = 0;  // The Euclidean norm.
};

// Returns zeros for a dtype that is neither floating-point nor complex.
TensorFingerprint FingerprintOnHost(DType dtype, const Segment& tensor);

// Whether `tensor` is free of NaN and infinity. Always true for integers and bool.
bool IsFiniteOnHost(DType dtype, const Segment& tensor);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_HOST_FINGERPRINT_H_
