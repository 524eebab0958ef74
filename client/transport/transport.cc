#include "client/transport/transport.h"

#include <utility>

#include "client/transport/cpu_transport.h"

namespace gradsync::internal {

absl::StatusOr<std::unique_ptr<Transport>> ConnectTransport(TransportOptions options) {
  if (options.kind != TransportOptions::Kind::kCpu) {
    return absl::FailedPreconditionError("this build of gradsync has no CUDA support");
  }
  return ConnectCpuTransport(std::move(options));
}

}  // namespace gradsync::internal
