// Runs gradsyncctl's commands. options.cc lists them, with their flags.
#ifndef GRADSYNC_SERVER_CTL_COMMANDS_H_
#define GRADSYNC_SERVER_CTL_COMMANDS_H_

#include "absl/status/status.h"
#include "server/ctl/options.h"

namespace gradsync::server {

// Runs `options.command` and prints its result. The caller is to print a returned error.
absl::Status RunCommand(const CtlOptions& options);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CTL_COMMANDS_H_
