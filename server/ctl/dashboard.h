// `gradsyncctl dashboard`: the dashboard for jobs that have no standing coordinator.
#ifndef GRADSYNC_SERVER_CTL_DASHBOARD_H_
#define GRADSYNC_SERVER_CTL_DASHBOARD_H_

#include "absl/status/status.h"
#include "server/ctl/options.h"

namespace gradsync::server {

// Serves the jobs that `options` selects on the loopback address, and prints how to get there. It
// returns only if it cannot start.
absl::Status ServeDashboard(const CtlOptions& options);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CTL_DASHBOARD_H_
