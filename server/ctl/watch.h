// `gradsyncctl watch`, which polls for jobs' progress and findings and prints what is new.
#ifndef GRADSYNC_SERVER_CTL_WATCH_H_
#define GRADSYNC_SERVER_CTL_WATCH_H_

#include "absl/status/status.h"
#include "server/ctl/options.h"

namespace gradsync::server {

// Returns once the job that `options` names has ended. If no job is named, it watches all jobs
// until it is interrupted. A failure of the first poll is returned. If a coordinator becomes
// unreachable later, that is printed and polling goes on.
absl::Status Watch(const CtlOptions& options);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CTL_WATCH_H_
