// Digests of tensors in host memory.
#ifndef GRADSYNC_CLIENT_TRANSPORT_HOST_FINGERPRINT_H_
#define GRADSYNC_CLIENT_TRANSPORT_HOST_FINGERPRINT_H_

#include "client/transport/layout.h"
#include "gradsync/dtype.h"

namespace gradsync::internal {

// Neither value depends on the tensor's strides, but for rounding.
struct TensorFingerprint {
  double projection = 0;  // The sum of the scalars, each under a sign drawn from its position.
  double norm = 0;
};

// Zero for a dtype that is neither floating-point nor complex.
TensorFingerprint FingerprintOnHost(DType dtype, const Segment& tensor);

bool IsFiniteOnHost(DType dtype, const Segment& tensor);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_HOST_FINGERPRINT_H_
