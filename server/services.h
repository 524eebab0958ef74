// What a daemon's servers share. All of it outlives them.
#ifndef GRADSYNC_SERVER_SERVICES_H_
#define GRADSYNC_SERVER_SERVICES_H_

#include "common/tls.h"
#include "server/access.h"
#include "server/admin.h"
#include "server/counters.h"
#include "server/dispatcher.h"
#include "server/history/history.h"
#include "server/lobby.h"

namespace gradsync::server {

struct Services {
  Dispatcher& dispatcher;
  Admin& admin;
  const History* history;  // May be null.
  const Tokens& tokens;
  const TlsFiles& tls;  // Without a certificate, there is no TLS.
  Lobby& lobby;
  Counters& counters;
  Dispatcher::Log log;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_SERVICES_H_
