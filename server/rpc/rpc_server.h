// The daemon's gRPC server: the worker and admin services, health checks and reflection.
#ifndef GRADSYNC_SERVER_RPC_RPC_SERVER_H_
#define GRADSYNC_SERVER_RPC_RPC_SERVER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "server/os/sockets.h"
#include "server/service/services.h"

namespace gradsync::server {

class RpcServer {
 public:
  // Applies gRPC's process-wide settings, and silences the logs of gRPC and protobuf. Call this
  // before any thread starts, because it changes the environment.
  static void PrepareProcess();

  // Starts serving on `listener`, on threads of its own. Fails with INVALID_ARGUMENT if the TLS
  // files are unusable.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(Listener listener,
                                                          const Services& services);

  // Ends every stream with UNAVAILABLE, and waits briefly for that status to reach the clients.
  virtual ~RpcServer() = default;

  // Resumes paused streams and cancels stuck ones. Call this every kTickInterval, from one thread.
  virtual void Tick() = 0;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_RPC_RPC_SERVER_H_
