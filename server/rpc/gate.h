// What every call passes first.
#ifndef GRADSYNC_SERVER_RPC_GATE_H_
#define GRADSYNC_SERVER_RPC_GATE_H_

#include <grpcpp/server_context.h>

#include "absl/status/status.h"
#include "server/service/access.h"
#include "server/service/counters.h"
#include "server/service/dispatcher.h"
#include "server/service/pending_connections.h"

namespace gradsync::server {

grpc::Status ToGrpc(const absl::Status& status);

// Checks a call's token, and lets its connection out of the lobby. Thread-safe.
struct Gate {
  grpc::Status AdmitWorker(const grpc::ServerContextBase& context) const;
  grpc::Status AdmitAdmin(const grpc::ServerContextBase& context) const;

  const Tokens& tokens;
  PendingConnections& lobby;
  Counters& counters;
  Dispatcher::Log log;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_RPC_GATE_H_
