// gradsyncd's settings, and the reading of them from its command line and environment.
#ifndef GRADSYNC_SERVER_DAEMON_OPTIONS_H_
#define GRADSYNC_SERVER_DAEMON_OPTIONS_H_

#include <spdlog/common.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <variant>

#include "absl/status/statusor.h"
#include "common/tls.h"
#include "server/core/base/limits.h"
#include "server/flags/flags.h"
#include "server/history/store.h"
#include "server/os/address.h"
#include "server/service/tokens.h"

namespace gradsync::server {

struct DaemonOptions {
  Address listen{"127.0.0.1", 29470};  // For gRPC.
  std::optional<Address> http;         // For the dashboard and the metrics. Absent if they are off.
  Tokens tokens;
  // True if no admin token was given, so that `tokens.admin` is a random one. Only the daemon's
  // registry entry then reveals it.
  bool generated_admin_token = false;
  TlsFiles tls;
  Limits limits;
  std::optional<std::filesystem::path> data_dir;  // Absent if no history is kept on disk.
  Retention retention;
  spdlog::level::level_enum log_level = spdlog::level::info;
  // If a job started this daemon for itself, the pid of the process that did so. Otherwise zero.
  std::uint32_t owner_pid = 0;
  // True if `data_dir` is the directory of one launch, under LaunchHistoryRoot().
  bool is_launch = false;
};

// Reads `arguments`, which exclude the program's name, along with the environment and the token and
// TLS files. Fails with INVALID_ARGUMENT for a bad or unsafe setting, such as listening beyond
// loopback without a token, and with UNAVAILABLE if the host to listen on cannot be resolved.
absl::StatusOr<std::variant<DaemonOptions, HelpText>> ReadDaemonOptions(
    std::span<const std::string> arguments);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_DAEMON_OPTIONS_H_
