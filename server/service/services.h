// What a daemon's servers share. All of it outlives them.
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

struct Services {
  Dispatcher& dispatcher;
  Admin& admin;
  const History* history;  // May be null.
  const Tokens& tokens;
  const TlsFiles& tls;  // Without a certificate, there is no TLS.
  PendingConnections& pending_connections;
  Counters& counters;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_SERVICE_SERVICES_H_
