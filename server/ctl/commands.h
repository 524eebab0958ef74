// What each of gradsyncctl's commands does.
#ifndef GRADSYNC_SERVER_CTL_COMMANDS_H_
#define GRADSYNC_SERVER_CTL_COMMANDS_H_

#include "absl/status/status.h"
#include "server/ctl/options.h"

namespace gradsync::server {

// Prints the result. The caller prints the error.
absl::Status RunCommand(const CtlOptions& options);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CTL_COMMANDS_H_
