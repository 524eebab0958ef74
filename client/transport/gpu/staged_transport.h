// Moves GPU memory through pinned host memory and Gloo.
#ifndef GRADSYNC_CLIENT_TRANSPORT_GPU_STAGED_TRANSPORT_H_
#define GRADSYNC_CLIENT_TRANSPORT_GPU_STAGED_TRANSPORT_H_

#include <memory>

#include "absl/status/statusor.h"
#include "client/transport/gpu/cuda_api.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

// `cuda` lives as long as the process.
absl::StatusOr<std::unique_ptr<Transport>> ConnectStagedTransport(TransportOptions options,
                                                                  CudaApi& cuda);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_GPU_STAGED_TRANSPORT_H_
