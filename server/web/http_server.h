// An HTTP server for the dashboard and the metrics. It is built on libevent.
#ifndef GRADSYNC_SERVER_WEB_HTTP_SERVER_H_
#define GRADSYNC_SERVER_WEB_HTTP_SERVER_H_

#include <functional>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "common/tls.h"
#include "server/os/sockets.h"
#include "server/service/pending_connections.h"
#include "server/web/pages.h"

namespace gradsync::server {

// What an HttpServer serves. Both functions run on the server's thread.
struct Site {
  // Returns the page that turns `request` away, or nothing if it has the right credentials.
  std::function<std::optional<Page>(const PageRequest& request)> refuse;
  // Answers a request that was not turned away.
  std::function<Page(const PageRequest& request)> answer;
};

class HttpServer {
 public:
  // Starts serving on `listener`, on one thread of its own. `pending_connections` must outlive the
  // server. TLS is off if `tls` names no certificate; if its files are unusable, this fails with
  // INVALID_ARGUMENT.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(Listener listener, const TlsFiles& tls,
                                                           PendingConnections& pending_connections,
                                                           Site site);

  // Stops serving, and waits for the thread to end.
  virtual ~HttpServer() = default;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_WEB_HTTP_SERVER_H_
