#include "server/daemon/options.h"

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/secrets.h"
#include "common/status_macros.h"
#include "common/text.h"
#include "server/daemon/logging.h"
#include "server/history/directory.h"
#include "server/os/sockets.h"

namespace gradsync::server {
namespace {

constexpr std::uint16_t kDefaultHttpPort = 29471;
constexpr std::uint32_t kLaunchesKept = 100;

// The values of the flags that do not go straight into DaemonOptions. Empty or zero if not given.
struct RawDaemonFlags {
  std::string listen;
  std::string http;
  TokenFileFlag worker_token{"--token-file", "GRADSYNC_TOKEN"};
  TokenFileFlag admin_token{"--admin-token-file", "GRADSYNC_ADMIN_TOKEN"};
  bool insecure = false;
  std::string data_dir;
  std::uint32_t keep_jobs = 0;
  std::string log_level;
  std::string launch;
};

std::vector<Flag> DaemonFlags(RawDaemonFlags& raw, DaemonOptions& options) {
  const auto with_default = [](const char* help, const auto& value) {
    return absl::StrCat(help, " Default ", value, ".");
  };
  return {
      {"--listen", "HOST:PORT", &raw.listen,
       with_default("For workers and gradsyncctl.", options.listen.ToString()) +
           "\nPort 0 picks a free one."},
      {"--http", "HOST:PORT|off", &raw.http,
       absl::StrCat("For the dashboard and /metrics. Default: the same host, and port ",
                    kDefaultHttpPort, ",\nor a free one if --listen has a port of its own.")},
      raw.worker_token.AsFlag("The token that workers must show; needed beyond loopback."),
      raw.admin_token.AsFlag("The token for gradsyncctl, the dashboard and the metrics. Without\n"
                             "one, only this user's gradsyncctl on this host is let in."),
      {"--insecure", "", &raw.insecure, "Listen beyond loopback without a worker token."},
      {"--tls-cert", "FILE", &options.tls.certificate,
       "Serve TLS on both ports, with this certificate."},
      {"--tls-key", "FILE", &options.tls.key, "The certificate's private key."},
      {"--tls-client-ca", "FILE", &options.tls.authority,
       "Require clients' certificates, signed by this authority."},
      {"--data-dir", "DIR", &raw.data_dir,
       "Keep history there. Default: only the last 16 jobs, in memory."},
      {"--keep-days", "N", &options.retention.days,
       with_default("Forget a job this many days after it ended.", options.retention.days)},
      {"--keep-jobs", "N", &raw.keep_jobs,
       with_default("Keep this many ended jobs.", options.retention.jobs)},
      {"--max-jobs", "N", &options.limits.jobs, with_default("Live jobs.", options.limits.jobs)},
      {"--max-ranks", "N", &options.limits.ranks,
       with_default("The ranks of all live jobs.", options.limits.ranks)},
      {"--max-unregistered", "N", &options.limits.unregistered,
       with_default("Connections that are yet to say who they are.", options.limits.unregistered)},
      {"--log-level", "LEVEL", &raw.log_level,
       "debug, info (the default), warning, error or off. A finding is\n"
       "logged at its own severity."},
      {"--owner-pid", "PID", &options.owner_pid,
       "Internal. Serve one job: log nothing by default, and exit once that\n"
       "process is gone and no rank or launcher is attached."},
      {"--launch", "NAME", &raw.launch,
       "Internal. Keep history under this name in GRADSYNC_HISTORY."},
  };
}

HelpText DaemonHelp(std::span<const Flag> flags) {
  return {
      "Usage: gradsyncd [FLAG...]\n\n"
      "Coordinates gradsync jobs until SIGTERM or SIGINT. Prints \"listening on HOST:PORT\" once "
      "it serves.\n\n" +
      DescribeFlags(flags)};
}

absl::Status ReadAddresses(const RawDaemonFlags& raw, DaemonOptions& options) {
  const std::uint16_t default_port = options.listen.port;
  if (!raw.listen.empty()) {
    GRADSYNC_ASSIGN_OR_RETURN(options.listen, ParseAddress(raw.listen));
  }
  if (raw.http == "off" || (raw.http.empty() && options.owner_pid != 0)) return absl::OkStatus();
  if (raw.http.empty()) {
    options.http = {options.listen.host,
                    options.listen.port == default_port ? kDefaultHttpPort : std::uint16_t{0}};
  } else {
    GRADSYNC_ASSIGN_OR_RETURN(options.http, ParseAddress(raw.http));
  }
  return absl::OkStatus();
}

absl::Status RequireToken(const Address& address, const std::string& token) {
  if (!token.empty()) return absl::OkStatus();
  GRADSYNC_ASSIGN_OR_RETURN(const bool loopback, IsLoopback(address));
  if (loopback) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      address.ToString(),
      " is beyond loopback, so it needs a token. Make one with `openssl rand "
      "-hex 32 > FILE` and give --token-file FILE, or give --insecure to let anyone start "
      "jobs"));
}

absl::Status ReadSecurity(const RawDaemonFlags& raw, DaemonOptions& options) {
  Tokens& tokens = options.tokens;
  GRADSYNC_ASSIGN_OR_RETURN(tokens.worker, raw.worker_token.Read());
  GRADSYNC_ASSIGN_OR_RETURN(tokens.admin, raw.admin_token.Read());
  if (!tokens.worker.empty() && tokens.worker == tokens.admin) {
    return absl::InvalidArgumentError(
        "the worker and admin tokens are the same, so any job could stop any other");
  }
  options.generated_admin_token = tokens.admin.empty();
  if (options.generated_admin_token) tokens.admin = NewToken();
  options.limits.needs_secret = !tokens.worker.empty();
  if (!raw.insecure) {
    GRADSYNC_RETURN_IF_ERROR(RequireToken(options.listen, tokens.worker));
  }
  if (!options.tls.authority.empty() && options.tls.certificate.empty()) {
    return absl::InvalidArgumentError("--tls-client-ca needs --tls-cert and --tls-key");
  }
  return ReadTlsFiles(options.tls).status();
}

void ReadHistorySettings(const RawDaemonFlags& raw, DaemonOptions& options) {
  if (!raw.data_dir.empty()) {
    options.data_dir = raw.data_dir;
  } else if (const auto root = LaunchHistoryRoot(); root && !raw.launch.empty()) {
    options.data_dir = *root / (kLaunchPrefix + raw.launch);
    options.is_launch = true;
    options.retention.jobs = kLaunchesKept;
  }
  if (raw.keep_jobs != 0) options.retention.jobs = raw.keep_jobs;
}

}  // namespace

absl::StatusOr<std::variant<DaemonOptions, HelpText>> ReadDaemonOptions(
    std::span<const std::string> arguments) {
  RawDaemonFlags raw;
  DaemonOptions options;
  const std::vector<Flag> flags = DaemonFlags(raw, options);
  GRADSYNC_ASSIGN_OR_RETURN(const CommandLine line, ParseCommandLine(flags, arguments));
  if (line.wants_help) return DaemonHelp(flags);
  if (line.wants_version) return VersionOf("gradsyncd");
  if (!line.positionals.empty()) {
    return absl::InvalidArgumentError("unexpected argument " + Quote(line.positionals.front()));
  }
  if (!raw.log_level.empty()) {
    GRADSYNC_ASSIGN_OR_RETURN(options.log_level, ParseLogLevel(raw.log_level));
  } else if (options.owner_pid != 0) {
    options.log_level = spdlog::level::off;
  }
  ReadHistorySettings(raw, options);
  GRADSYNC_RETURN_IF_ERROR(ReadAddresses(raw, options));
  GRADSYNC_RETURN_IF_ERROR(ReadSecurity(raw, options));
  return options;
}

}  // namespace gradsync::server
