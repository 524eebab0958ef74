// What gradsyncd serves over HTTP: its dashboard and /metrics, both behind the admin token.
#ifndef GRADSYNC_SERVER_WEB_DAEMON_SITE_H_
#define GRADSYNC_SERVER_WEB_DAEMON_SITE_H_

#include "server/service/services.h"
#include "server/web/http_server.h"

namespace gradsync::server {

Site DaemonSite(const Services& services);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_WEB_DAEMON_SITE_H_
