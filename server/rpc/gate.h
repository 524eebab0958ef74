// What every call passes first.
#ifndef GRADSYNC_SERVER_RPC_GATE_H_
#define GRADSYNC_SERVER_RPC_GATE_H_

#include <grpcpp/server_context.h>

#include "absl/status/status.h"
#include "server/access.h"
#include "server/counters.h"
#include "server/dispatcher.h"
#include "server/lobby.h"

namespace gradsync::server {

grpc::Status ToGrpc(const absl::Status& status);

// Checks a call's token, and lets its connection out of the lobby. Thread-safe.
struct Gate {
  grpc::Status AdmitWorker(const grpc::ServerContextBase& context) const;
  grpc::Status AdmitAdmin(const grpc::ServerContextBase& context) const;

  const Tokens& tokens;
  Lobby& lobby;
  Counters& counters;
  Dispatcher::Log log;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_RPC_GATE_H_
