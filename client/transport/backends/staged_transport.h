// The backend for tensors on a GPU that moves them without NCCL. It packs them into pinned host
// memory, and runs the collective there over Gloo.
#ifndef GRADSYNC_CLIENT_TRANSPORT_BACKENDS_STAGED_TRANSPORT_H_
#define GRADSYNC_CLIENT_TRANSPORT_BACKENDS_STAGED_TRANSPORT_H_

#include <memory>

#include "absl/status/statusor.h"
#include "client/transport/gpu/cuda_api.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

// ConnectTransport() for kStaged, with the given CUDA. `cuda` must live as long as the process,
// because the worker's thread may outlive the transport.
absl::StatusOr<std::unique_ptr<Transport>> ConnectStagedTransport(TransportOptions options,
                                                                  CudaApi& cuda);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_BACKENDS_STAGED_TRANSPORT_H_
