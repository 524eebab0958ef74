// The backend for tensors on a GPU that moves them with NCCL.
#ifndef GRADSYNC_CLIENT_TRANSPORT_BACKENDS_NCCL_TRANSPORT_H_
#define GRADSYNC_CLIENT_TRANSPORT_BACKENDS_NCCL_TRANSPORT_H_

#include <memory>

#include "absl/status/statusor.h"
#include "client/transport/gpu/cuda_api.h"
#include "client/transport/nccl/api.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

// ConnectTransport() for kNccl, with the given CUDA and NCCL. `cuda` must live as long as the
// process, because the worker's thread may outlive the transport.
absl::StatusOr<std::unique_ptr<Transport>> ConnectNcclTransport(TransportOptions options,
                                                                CudaApi& cuda, const NcclApi& nccl);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_BACKENDS_NCCL_TRANSPORT_H_
