// Other users of the host can reach the loopback address too, so every path begins with a random
// token. A cookie would not do, because browsers send it to every port of the host.
#include "server/ctl/dashboard.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <climits>
#include <csignal>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "common/json.h"
#include "common/secrets.h"
#include "common/status_macros.h"
#include "common/text.h"
#include "server/ctl/output.h"
#include "server/ctl/sources.h"
#include "server/web/http_server.h"

namespace gradsync::server {
namespace {

constexpr std::size_t kMostPendingConnections = 64;

// Jobs come and go, so each request looks for its sources anew.
absl::StatusOr<v1::ListJobsResponse> ListAllJobs(const CtlOptions& options,
                                                 const v1::ListJobsRequest& request) {
  v1::ListJobsResponse list;
  absl::StatusOr<Sources> sources = Sources::Find(options, Sources::Scope::kAll);
  if (sources.status() == NoCoordinator()) return list;
  GRADSYNC_RETURN_IF_ERROR(sources.status());
  GRADSYNC_ASSIGN_OR_RETURN(const auto jobs, sources->Jobs(request.job(), request.last()));
  for (const Sources::Job& job : jobs) *list.add_jobs() = job.summary;
  list.set_history_problem(absl::StrJoin(sources->problems(), " "));
  return list;
}

absl::StatusOr<v1::GetJobResponse> GetAnyJob(const CtlOptions& options,
                                             const v1::GetJobRequest& request) {
  GRADSYNC_ASSIGN_OR_RETURN(Sources sources, Sources::Find(options, Sources::Scope::kAll));
  GRADSYNC_ASSIGN_OR_RETURN(const Sources::Job job, sources.OneJob(request.job()));
  return job.source->GetJob(request);
}

// `root` is the path of the front page without its last slash.
Site SiteUnder(const std::string& root, const CtlOptions& options) {
  const JobSource source{std::bind_front(ListAllJobs, options),
                         std::bind_front(GetAnyJob, options)};
  return {.refuse = [root](const PageRequest& request) -> std::optional<Page> {
            if (SecretsMatch(request.path.substr(0, root.size() + 1), root + "/"))
              return std::nullopt;
            return ErrorPage(403,
                             "open the whole address that `gradsyncctl dashboard` has printed");
          },
          .answer =
              [root, source](PageRequest request) {
                request.path.erase(0, root.size());
                return DashboardPage(std::move(request), source);
              }};
}

// Quotes `text` if a shell would not take it as it is, as with the user name DOMAIN\me.
std::string ShellWord(const std::string& text) {
  const auto is_plain = [](unsigned char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_';
  };
  if (std::ranges::all_of(text, is_plain)) return text;
  return absl::StrCat("'", absl::StrReplaceAll(Printable(text), {{"'", R"('\'')"}}), "'");
}

std::string SshCommand(std::uint16_t port) {
  std::array<char, HOST_NAME_MAX + 1> host = {};
  gethostname(host.data(), HOST_NAME_MAX);
  const passwd* const user = getpwuid(geteuid());
  return absl::StrFormat("ssh -N -L %d:127.0.0.1:%d %s%s", port, port,
                         user == nullptr ? "" : ShellWord(user->pw_name) + "@",
                         ShellWord(host.data()));
}

}  // namespace

absl::Status ServeDashboard(const CtlOptions& options) {
  // A source that the user has named should answer now. Otherwise, jobs may be yet to start.
  if (!options.coordinator.empty() || !options.data_dir.empty()) {
    GRADSYNC_RETURN_IF_ERROR(ListAllJobs(options, {}).status());
  }
  std::signal(SIGPIPE, SIG_IGN);
  GRADSYNC_ASSIGN_OR_RETURN(Listener listener,
                            Listen({"127.0.0.1", static_cast<std::uint16_t>(options.port)}));
  const Address address = listener.address;
  const std::string root = "/" + NewToken();
  Counters counters;
  PendingConnections pending_connections(kMostPendingConnections, counters);
  GRADSYNC_ASSIGN_OR_RETURN(
      const auto server,
      HttpServer::Start(std::move(listener), {}, pending_connections, SiteUnder(root, options)));

  const std::string url = absl::StrCat("http://", address.ToString(), root, "/");
  const std::string ssh = SshCommand(address.port);
  GRADSYNC_RETURN_IF_ERROR(Print(
      options.json
          ? absl::StrCat(R"({"url":)", AsJsonString(url), R"(,"ssh":)", AsJsonString(ssh), "}\n")
          : absl::StrCat(
                "Open this address, and keep it to yourself. Ctrl-C ends the dashboard.\n  ", url,
                "\nIf your browser is on another machine, first run this there:\n  ", ssh, "\n")));
  while (true) {
    std::this_thread::sleep_for(std::chrono::seconds(1));
    pending_connections.Expire(std::chrono::steady_clock::now());
  }
}

}  // namespace gradsync::server
