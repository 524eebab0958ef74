// The backend for tensors in host memory. Members on one host exchange data through shared memory,
// and hosts exchange it over Gloo. If no members share memory, all use the framework's process
// group, or Gloo if there is none.
#ifndef GRADSYNC_CLIENT_TRANSPORT_BACKENDS_CPU_TRANSPORT_H_
#define GRADSYNC_CLIENT_TRANSPORT_BACKENDS_CPU_TRANSPORT_H_

#include <memory>

#include "absl/status/statusor.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

absl::StatusOr<std::unique_ptr<Transport>> ConnectCpuTransport(TransportOptions options);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_BACKENDS_CPU_TRANSPORT_H_
