#include "client/transport/factory/connect_transport.h"

#include <utility>

#include "client/transport/backends/cpu_transport.h"
#include "client/transport/backends/nccl_transport.h"
#include "client/transport/backends/process_group_transport.h"
#include "client/transport/backends/staged_transport.h"
#include "client/transport/gpu/cuda_api.h"
#include "client/transport/nccl/api.h"
#include "common/status_macros.h"

namespace gradsync::internal {

absl::StatusOr<std::unique_ptr<Transport>> ConnectTransport(TransportOptions options) {
  if (options.process_group != nullptr && options.kind != TransportOptions::Kind::kCpu) {
    GRADSYNC_ASSIGN_OR_RETURN(CudaApi* const cuda, LoadCuda());
    return ConnectGpuProcessGroupTransport(std::move(options), *cuda);
  }
  switch (options.kind) {
    case TransportOptions::Kind::kCpu:
      return ConnectCpuTransport(std::move(options));
    case TransportOptions::Kind::kStaged: {
      GRADSYNC_ASSIGN_OR_RETURN(CudaApi* const cuda, LoadCuda());
      return ConnectStagedTransport(std::move(options), *cuda);
    }
    case TransportOptions::Kind::kNccl: {
      GRADSYNC_ASSIGN_OR_RETURN(CudaApi* const cuda, LoadCuda());
      GRADSYNC_ASSIGN_OR_RETURN(const NcclApi nccl, LoadNccl());
      return ConnectNcclTransport(std::move(options), *cuda, nccl);
    }
  }
  return absl::InvalidArgumentError("unknown kind of transport");
}

}  // namespace gradsync::internal
