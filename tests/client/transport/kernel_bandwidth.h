#ifndef GRADSYNC_TESTS_CLIENT_TRANSPORT_KERNEL_BANDWIDTH_H_
#define GRADSYNC_TESTS_CLIENT_TRANSPORT_KERNEL_BANDWIDTH_H_

#include <string>

#include "absl/status/statusor.h"
#include "client/transport/gpu/cuda_api.h"

namespace gradsync::internal {

// Times packing and unpacking on a real GPU 0, turn by turn with the driver's own copy. Returns a
// JSON object with the bytes per second that each reads and writes.
absl::StatusOr<std::string> MeasureBandwidth(CudaApi& cuda);

}  // namespace gradsync::internal

#endif  // GRADSYNC_TESTS_CLIENT_TRANSPORT_KERNEL_BANDWIDTH_H_
