// Serves the dashboard and the metrics, on one thread of its own.
#ifndef GRADSYNC_SERVER_WEB_HTTP_SERVER_H_
#define GRADSYNC_SERVER_WEB_HTTP_SERVER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "server/os/sockets.h"
#include "server/service/services.h"

namespace gradsync::server {

class HttpServer {
 public:
  // Every page needs the admin token, if there is one. It uses the same TLS as gRPC.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(Listener listener,
                                                           const Services& services);

  virtual ~HttpServer() = default;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_WEB_HTTP_SERVER_H_
