// gradsyncd's command line.
#ifndef GRADSYNC_SERVER_DAEMON_OPTIONS_H_
#define GRADSYNC_SERVER_DAEMON_OPTIONS_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "common/tls.h"
#include "server/core/base/limits.h"
#include "server/flags.h"
#include "server/history/store.h"
#include "server/service/access.h"

namespace gradsync::server {

extern const char* const kDaemonUsage;

struct DaemonOptions {
  Address listen{"127.0.0.1", 29470};
  std::optional<Address> http;
  Tokens tokens;
  bool made_admin_token = false;  // Then only the registry has it.
  TlsFiles tls;
  Limits limits;
  std::optional<std::filesystem::path> data_dir;
  Retention retention;
  std::uint32_t owner = 0;  // A process, for a job's own coordinator.
  bool is_launch = false;   // `data_dir` is one of those under OwnHistoryRoot().
};

absl::StatusOr<CommandLine> ParseDaemonCommandLine(std::span<char* const> arguments);

// Also reads the environment and the files that are named, and refuses what would be unsafe.
absl::StatusOr<DaemonOptions> ReadDaemonOptions(const CommandLine& line);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_DAEMON_OPTIONS_H_
