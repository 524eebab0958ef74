// The backend that packs tensors into the framework's memory, and has the framework's process group
// run the collectives. Host memory and GPU memory differ only in the code that packs and unpacks.
#ifndef GRADSYNC_CLIENT_TRANSPORT_BACKENDS_PROCESS_GROUP_TRANSPORT_H_
#define GRADSYNC_CLIENT_TRANSPORT_BACKENDS_PROCESS_GROUP_TRANSPORT_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/transport/gpu/cuda_api.h"
#include "client/transport/support/monitor.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

// The backend for host memory, over `options.process_group`. `obstacle` is Route::obstacle.
std::unique_ptr<Transport> NewHostProcessGroupBackend(const TransportOptions& options,
                                                      std::shared_ptr<Monitor> monitor,
                                                      std::string obstacle);

// ConnectTransport() for GPU memory and `options.process_group`, with the given CUDA. The
// `consumer` of each Finish() must be the framework's current stream.
absl::StatusOr<std::unique_ptr<Transport>> ConnectGpuProcessGroupTransport(TransportOptions options,
                                                                           CudaApi& cuda);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_BACKENDS_PROCESS_GROUP_TRANSPORT_H_
