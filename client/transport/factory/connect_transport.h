// Chooses the backend for a TransportOptions::Kind. This is how the rest of the client gets a
// transport.
#ifndef GRADSYNC_CLIENT_TRANSPORT_FACTORY_CONNECT_TRANSPORT_H_
#define GRADSYNC_CLIENT_TRANSPORT_FACTORY_CONNECT_TRANSPORT_H_

#include <memory>

#include "absl/status/statusor.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

// Creates a transport and connects it to the other members, which must make the same call. Blocks
// until they have. Fails with FAILED_PRECONDITION, naming what is missing, if this build or this
// host cannot provide `options.kind`.
absl::StatusOr<std::unique_ptr<Transport>> ConnectTransport(TransportOptions options);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_FACTORY_CONNECT_TRANSPORT_H_
