// Measures the speed of the pack and unpack kernels, for `gradsync_kernel_check --bandwidth`.
#ifndef GRADSYNC_TESTS_CLIENT_TRANSPORT_GPU_KERNEL_BANDWIDTH_H_
#define GRADSYNC_TESTS_CLIENT_TRANSPORT_GPU_KERNEL_BANDWIDTH_H_

#include <string>

#include "absl/status/statusor.h"
#include "client/transport/gpu/cuda_api.h"

namespace gradsync::internal {

// Times packing, unpacking and the driver's own copy in turns, on the real GPU 0. Returns a JSON
// object with the bytes per second that each of them reads and writes.
absl::StatusOr<std::string> MeasureBandwidth(CudaApi& cuda);

}  // namespace gradsync::internal

#endif  // GRADSYNC_TESTS_CLIENT_TRANSPORT_GPU_KERNEL_BANDWIDTH_H_
