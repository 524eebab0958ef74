// The parts of a daemon that its gRPC and HTTP servers share.
#ifndef GRADSYNC_SERVER_SERVICE_SERVICES_H_
#define GRADSYNC_SERVER_SERVICE_SERVICES_H_

#include "common/tls.h"
#include "server/history/history.h"
#include "server/service/admin.h"
#include "server/service/counters.h"
#include "server/service/dispatcher.h"
#include "server/service/pending_connections.h"
#include "server/service/tokens.h"

namespace gradsync::server {

// These are all borrowed, and must outlive both servers.
struct Services {
  Dispatcher& dispatcher;
  Admin& admin;
  const History* history;  // Null if no history is kept on disk.
  const Tokens& tokens;
  const TlsFiles& tls;  // TLS is off if this names no certificate.
  PendingConnections& pending_connections;
  Counters& counters;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_SERVICE_SERVICES_H_
