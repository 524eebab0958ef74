#ifndef GRADSYNC_TESTS_CLIENT_TRANSPORT_KERNEL_COMPARISON_H_
#define GRADSYNC_TESTS_CLIENT_TRANSPORT_KERNEL_COMPARISON_H_

#include "absl/status/statusor.h"
#include "client/transport/gpu/cuda_api.h"

namespace gradsync::internal {

// Packs and unpacks random bits with the kernels and with the host's code, over all dtypes, awkward
// layouts and both kinds of staging memory. Gives the number of cases, or the first that differs.
absl::StatusOr<int> CompareKernelsWithHost(CudaApi& cuda, int ordinal);

}  // namespace gradsync::internal

#endif  // GRADSYNC_TESTS_CLIENT_TRANSPORT_KERNEL_COMPARISON_H_
