// Moves host memory through shared memory on a host, and over Gloo between hosts.
#ifndef GRADSYNC_CLIENT_TRANSPORT_CPU_TRANSPORT_H_
#define GRADSYNC_CLIENT_TRANSPORT_CPU_TRANSPORT_H_

#include <memory>

#include "absl/status/statusor.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

absl::StatusOr<std::unique_ptr<Transport>> ConnectCpuTransport(TransportOptions options);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_CPU_TRANSPORT_H_
