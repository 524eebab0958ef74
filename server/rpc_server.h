// Serves a dispatcher over gRPC, with health checks and reflection.
#ifndef GRADSYNC_SERVER_RPC_SERVER_H_
#define GRADSYNC_SERVER_RPC_SERVER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "server/dispatcher.h"
#include "server/flags.h"

namespace gradsync::server {

class RpcServer {
 public:
  // Starts serving. `dispatcher` must outlive the result. Silences gRPC's and protobuf's own logs
  // for the whole process.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(const Address& address,
                                                          Dispatcher& dispatcher);

  // Ends every stream with UNAVAILABLE, and waits briefly for them to hear of it.
  virtual ~RpcServer() = default;

  // With the port that was picked, if zero was asked for.
  virtual const Address& address() const = 0;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_RPC_SERVER_H_
