// gradsyncctl's settings, and the reading of them from its command line and environment.
#ifndef GRADSYNC_SERVER_CTL_OPTIONS_H_
#define GRADSYNC_SERVER_CTL_OPTIONS_H_

#include <cstdint>
#include <span>
#include <string>
#include <variant>

#include "absl/status/statusor.h"
#include "common/tls.h"
#include "server/flags/flags.h"

namespace gradsync::server {

struct CtlOptions {
  std::string command;  // Such as "jobs" or "abort".
  std::string job;      // A job's id or name. Empty if none was given.
  bool json = false;

  // Where to get the answers. At most one of these is set. If neither is, gradsyncctl asks this
  // user's coordinators on this host.
  std::string coordinator;
  std::string data_dir;

  std::string admin_token;
  TlsFiles tls;

  std::string reason;                  // For `abort`.
  std::string output;                  // For `trace`: the file to write.
  std::uint32_t last = 20;             // For `jobs`: how many ended jobs to list.
  std::uint32_t interval_seconds = 2;  // For `watch`.
  std::uint32_t port = 0;              // For `dashboard`. Zero picks a free port.
};

// Reads `arguments`, which exclude the program's name, along with the environment and the token's
// file. Any failure is a usage error.
absl::StatusOr<std::variant<CtlOptions, HelpText>> ReadCtlOptions(
    std::span<const std::string> arguments);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CTL_OPTIONS_H_
