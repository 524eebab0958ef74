#include "server/daemon/options.h"

#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/secrets.h"
#include "common/status_macros.h"
#include "common/text.h"
#include "server/history/directory.h"
#include "server/os/sockets.h"

namespace gradsync::server {
namespace {

constexpr std::uint16_t kDefaultHttpPort = 29471;
constexpr std::uint32_t kLaunchesKept = 100;

absl::Status ReadAddresses(const CommandLine& line, DaemonOptions& options) {
  const std::uint16_t default_port = options.listen.port;
  if (line.flags.contains("--listen")) {
    GRADSYNC_ASSIGN_OR_RETURN(options.listen, ParseAddress(line.Value("--listen")));
  }
  const std::string http = line.Value("--http");
  if (http == "off" || (http.empty() && options.owner != 0)) return absl::OkStatus();
  if (http.empty()) {
    options.http = {options.listen.host,
                    options.listen.port == default_port ? kDefaultHttpPort : std::uint16_t{0}};
  } else {
    GRADSYNC_ASSIGN_OR_RETURN(options.http, ParseAddress(http));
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

absl::Status ReadSecurity(const CommandLine& line, DaemonOptions& options) {
  Tokens& tokens = options.tokens;
  GRADSYNC_ASSIGN_OR_RETURN(tokens.worker, line.Token("--token-file", "GRADSYNC_TOKEN"));
  GRADSYNC_ASSIGN_OR_RETURN(tokens.admin, line.Token("--admin-token-file", "GRADSYNC_ADMIN_TOKEN"));
  if (!tokens.worker.empty() && tokens.worker == tokens.admin) {
    return absl::InvalidArgumentError(
        "the worker and admin tokens are the same, so any job could stop any other");
  }
  options.generated_admin_token = tokens.admin.empty();
  if (options.generated_admin_token) tokens.admin = NewToken();
  options.limits.needs_secret = !tokens.worker.empty();
  if (!line.flags.contains("--insecure")) {
    GRADSYNC_RETURN_IF_ERROR(RequireToken(options.listen, tokens.worker));
  }
  options.tls = {line.Value("--tls-client-ca"), line.Value("--tls-cert"), line.Value("--tls-key")};
  if (!options.tls.authority.empty() && options.tls.certificate.empty()) {
    return absl::InvalidArgumentError("--tls-client-ca needs --tls-cert and --tls-key");
  }
  return ReadTlsFiles(options.tls).status();
}

void ChooseDataDirectory(const CommandLine& line, DaemonOptions& options) {
  if (line.flags.contains("--data-dir")) {
    options.data_dir = line.Value("--data-dir");
  } else if (const auto root = LaunchHistoryRoot(); root && line.flags.contains("--launch")) {
    options.data_dir = *root / (kLaunchPrefix + line.Value("--launch"));
    options.is_launch = true;
    options.retention.jobs = kLaunchesKept;
  }
}

}  // namespace

const char* const kDaemonUsage = R"(Usage: gradsyncd [FLAG...]

Coordinates gradsync jobs until SIGTERM or SIGINT. Prints "listening on HOST:PORT" once it serves.

  --listen HOST:PORT       For workers and gradsyncctl. Default 127.0.0.1:29470. Port 0 picks a
                           free one.
  --http HOST:PORT|off     For the dashboard and /metrics. Default: the same host, and port 29471,
                           or a free one if --listen has a port of its own.

  --token-file FILE        The token that workers must show; needed beyond loopback. Default:
                           GRADSYNC_TOKEN_FILE or GRADSYNC_TOKEN.
  --admin-token-file FILE  The token for gradsyncctl, the dashboard and the metrics. Default:
                           GRADSYNC_ADMIN_TOKEN_FILE or GRADSYNC_ADMIN_TOKEN. Without one, only
                           this user's gradsyncctl on this host is let in.
  --insecure               Listen beyond loopback without a worker token.
  --tls-cert FILE          Serve TLS on both ports, with this certificate
  --tls-key FILE           and this key.
  --tls-client-ca FILE     Require clients' certificates, signed by this authority.

  --data-dir DIR           Keep history there. Default: only the last 16 jobs, in memory.
  --keep-days N            Forget a job so long after it ended. Default 30.
  --keep-jobs N            Keep so many ended jobs. Default 10000.

  --max-jobs N             Live jobs. Default 1024.
  --max-ranks N            The ranks of all live jobs. Default 262144.
  --max-unregistered N     Connections that are yet to say who they are. Default 8192.

  --owner-pid PID          Internal. Serve one job: log nothing, and exit once that process is gone
                           and no rank or launcher is attached.
  --launch NAME            Internal. Keep history under this name in GRADSYNC_HISTORY.
)";

absl::StatusOr<CommandLine> ParseDaemonCommandLine(std::span<char* const> arguments) {
  return ParseCommandLine(
      arguments,
      {"--listen", "--http", "--token-file", "--admin-token-file", "--tls-cert", "--tls-key",
       "--tls-client-ca", "--data-dir", "--keep-days", "--keep-jobs", "--max-jobs", "--max-ranks",
       "--max-unregistered", "--owner-pid", "--launch"},
      {"--insecure"});
}

absl::StatusOr<DaemonOptions> ReadDaemonOptions(const CommandLine& line) {
  if (!line.words.empty()) {
    return absl::InvalidArgumentError("unexpected argument " + Quote(line.words.front()));
  }
  DaemonOptions options;
  ChooseDataDirectory(line, options);
  for (const auto& [flag, number] :
       {std::pair("--owner-pid", &options.owner), std::pair("--keep-days", &options.retention.days),
        std::pair("--keep-jobs", &options.retention.jobs),
        std::pair("--max-jobs", &options.limits.jobs),
        std::pair("--max-ranks", &options.limits.ranks),
        std::pair("--max-unregistered", &options.limits.unregistered)}) {
    GRADSYNC_RETURN_IF_ERROR(line.ReadNumber(flag, *number));
  }
  GRADSYNC_RETURN_IF_ERROR(ReadAddresses(line, options));
  GRADSYNC_RETURN_IF_ERROR(ReadSecurity(line, options));
  return options;
}

}  // namespace gradsync::server
