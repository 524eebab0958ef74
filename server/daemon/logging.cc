#include "server/daemon/logging.h"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include "common/text.h"

namespace gradsync::server {
namespace {

std::shared_ptr<spdlog::logger> NewStderrLogger(const std::string& pattern) {
  auto logger = std::make_shared<spdlog::logger>("gradsyncd",
                                                 std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_pattern(pattern, spdlog::pattern_time_type::utc);
  return logger;
}

}  // namespace

absl::StatusOr<spdlog::level::level_enum> ParseLogLevel(const std::string& name) {
  // spdlog's own parser would take a misspelt name for "off".
  for (const char* known : {"debug", "info", "warning", "error", "off"}) {
    if (name == known) return spdlog::level::from_str(name);
  }
  return absl::InvalidArgumentError("the log level is debug, info, warning, error or off, not " +
                                    Quote(name));
}

void StartLogging(spdlog::level::level_enum level) {
  spdlog::set_default_logger(NewStderrLogger("%Y-%m-%dT%H:%M:%S.%eZ %v"));
  spdlog::set_level(level);
}

std::shared_ptr<spdlog::logger> NewOwnerLogger() { return NewStderrLogger("gradsync: %v"); }

}  // namespace gradsync::server
