// Checks the pack and unpack kernels against the host's code. It runs on the CUDA double in
// transport_test, and on a real GPU in gradsync_kernel_check.
#ifndef GRADSYNC_TESTS_CLIENT_TRANSPORT_GPU_KERNEL_COMPARISON_H_
#define GRADSYNC_TESTS_CLIENT_TRANSPORT_GPU_KERNEL_COMPARISON_H_

#include "absl/status/statusor.h"
#include "client/transport/gpu/cuda_api.h"

namespace gradsync::internal {

// Packs and unpacks random bits with the kernels and with the host's code, for all dtypes, awkward
// layouts and both kinds of staging memory. Returns the number of cases, or an error that describes
// the first case that differs.
absl::StatusOr<int> CompareKernelsWithHost(CudaApi& cuda, int ordinal);

}  // namespace gradsync::internal

#endif  // GRADSYNC_TESTS_CLIENT_TRANSPORT_GPU_KERNEL_COMPARISON_H_
