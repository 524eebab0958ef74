// Serves workers and operators over gRPC, with health checks and reflection.
#ifndef GRADSYNC_SERVER_RPC_RPC_SERVER_H_
#define GRADSYNC_SERVER_RPC_RPC_SERVER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "server/os/sockets.h"
#include "server/service/services.h"

namespace gradsync::server {

class RpcServer {
 public:
  // Sets gRPC up, and silences its logs and protobuf's. To be called before any thread starts.
  static void PrepareProcess();

  // Starts serving.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(Listener listener,
                                                          const Services& services);

  // Ends every stream with UNAVAILABLE, and waits briefly for them to hear of it.
  virtual ~RpcServer() = default;

  // To be called every kTickInterval, from one thread.
  virtual void Tick() = 0;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_RPC_RPC_SERVER_H_
