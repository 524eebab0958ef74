#include "client/transport/transport.h"

#include <utility>

#include "client/transport/backends/cpu_transport.h"
#include "client/transport/backends/nccl_transport.h"
#include "client/transport/backends/staged_transport.h"
#include "client/transport/gpu/cuda_api.h"
#include "client/transport/nccl/api.h"
#include "common/status_macros.h"

namespace gradsync::internal {

absl::Status Transport::Run(Slot& slot, const Transfer& transfer, const Ends& ends, Stream stream) {
  GRADSYNC_RETURN_IF_ERROR(Start(slot, transfer, ends.sources, ends.pack_scale, {&stream, 1}));
  return Finish(slot, ends.destinations, ends.unpack_scale, stream);
}

absl::StatusOr<std::unique_ptr<Transport>> ConnectTransport(TransportOptions options) {
  if (options.kind == TransportOptions::Kind::kCpu) return ConnectCpuTransport(std::move(options));
  GRADSYNC_ASSIGN_OR_RETURN(CudaApi* const cuda, LoadCuda());
  if (options.kind == TransportOptions::Kind::kStaged) {
    return ConnectStagedTransport(std::move(options), *cuda);
  }
  GRADSYNC_ASSIGN_OR_RETURN(const NcclApi nccl, LoadNccl());
  return ConnectNcclTransport(std::move(options), *cuda, nccl);
}

}  // namespace gradsync::internal
