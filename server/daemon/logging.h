// gradsyncd's log, which goes to standard error through spdlog.
//
// Entries quote job names and error text from users, so always pass such text as an argument, as in
// `spdlog::info("{}", text)`, and never as the format string.
#ifndef GRADSYNC_SERVER_DAEMON_LOGGING_H_
#define GRADSYNC_SERVER_DAEMON_LOGGING_H_

#include <spdlog/common.h>
#include <spdlog/fwd.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace gradsync::server {

// Accepts debug, info, warning, error and off. Fails with INVALID_ARGUMENT for any other name.
absl::StatusOr<spdlog::level::level_enum> ParseLogLevel(const std::string& name);

// Makes spdlog's default logger write the entries of `level` and above, each after its time in UTC.
// Call this before any thread starts.
void StartLogging(spdlog::level::level_enum level);

// A logger for what the user of a job's own coordinator should see. The process that starts such a
// coordinator copies to the job's terminal whatever comes before the "listening on" line, so these
// entries begin with "gradsync: " instead of the time.
std::shared_ptr<spdlog::logger> NewOwnerLogger();

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_DAEMON_LOGGING_H_
