// The token check with which every call of the worker and admin services begins.
#ifndef GRADSYNC_SERVER_RPC_AUTHENTICATOR_H_
#define GRADSYNC_SERVER_RPC_AUTHENTICATOR_H_

#include <grpcpp/server_context.h>

#include "absl/status/status.h"
#include "server/service/counters.h"
#include "server/service/pending_connections.h"
#include "server/service/tokens.h"

namespace gradsync::server {

grpc::Status ToGrpc(const absl::Status& status);

// Checks the token in a call's metadata. On success, the call's connection stops being pending. A
// failure is counted, and may be logged. Thread-safe.
struct Authenticator {
  grpc::Status CheckWorker(const grpc::ServerContextBase& context) const;
  grpc::Status CheckAdmin(const grpc::ServerContextBase& context) const;

  const Tokens& tokens;
  PendingConnections& pending_connections;
  Counters& counters;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_RPC_AUTHENTICATOR_H_
