// Is compiled instead of cuda_api.cu in a build without nvcc, so that asking for a GPU transport
// gives a clear error.
#include "client/transport/gpu/cuda_api.h"

namespace gradsync::internal {

absl::StatusOr<CudaApi*> LoadCuda() {
  return absl::FailedPreconditionError(
      "gradsync was built without CUDA; build it again with nvcc 12 or newer on the PATH");
}

}  // namespace gradsync::internal
