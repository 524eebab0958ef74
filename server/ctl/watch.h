// `gradsyncctl watch`.
#ifndef GRADSYNC_SERVER_CTL_WATCH_H_
#define GRADSYNC_SERVER_CTL_WATCH_H_

#include "absl/status/status.h"
#include "server/ctl/options.h"

namespace gradsync::server {

// Returns when the chosen job has ended, which is never if none is chosen. Once a coordinator has
// answered, its absence is reported and waited out.
absl::Status Watch(const CtlOptions& options);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CTL_WATCH_H_
