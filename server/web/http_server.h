// The daemon's HTTP server, for the dashboard and the metrics. It is built on libevent.
#ifndef GRADSYNC_SERVER_WEB_HTTP_SERVER_H_
#define GRADSYNC_SERVER_WEB_HTTP_SERVER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "server/os/sockets.h"
#include "server/service/services.h"

namespace gradsync::server {

class HttpServer {
 public:
  // Starts serving on `listener`, on one thread of its own. Every page needs the admin token. TLS
  // uses the same files as for gRPC; if they are unusable, this fails with INVALID_ARGUMENT.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(Listener listener,
                                                           const Services& services);

  // Stops serving, and waits for the thread to end.
  virtual ~HttpServer() = default;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_WEB_HTTP_SERVER_H_
