#include "server/web/daemon_site.h"

#include <spdlog/spdlog.h>

#include <functional>
#include <optional>
#include <vector>

#include "common/text.h"
#include "server/web/metrics.h"

namespace gradsync::server {
namespace {

std::optional<Page> RefuseWithoutToken(const Services& services, const PageRequest& request) {
  if (services.tokens.CheckAdmin(request.authorization).ok()) return std::nullopt;
  // A browser sends no credentials until it has been asked for them, so a request without any is
  // not counted as a refusal.
  if (!request.authorization.empty()) services.counters.Count(Refusal::kToken);
  return ErrorPage(401, "this needs the admin token: as the password, or as a bearer token");
}

Page DaemonPage(const Services& services, const PageRequest& request) {
  spdlog::debug("HTTP request for {}", Quote(request.path));
  if (request.path != "/metrics") {
    return DashboardPage(request, {std::bind_front(&Admin::ListJobs, &services.admin),
                                   std::bind_front(&Admin::GetJob, &services.admin)});
  }
  const std::vector<v1::JobSummary> jobs =
      services.dispatcher.Inspect([](const Coordinator& core) { return core.Summaries(""); });
  const bool failing = services.history != nullptr && !services.history->healthy();
  return {200, "text/plain; version=0.0.4; charset=utf-8",
          RenderMetrics(jobs, services.counters, failing)};
}

}  // namespace

Site DaemonSite(const Services& services) {
  return {std::bind_front(RefuseWithoutToken, services), std::bind_front(DaemonPage, services)};
}

}  // namespace gradsync::server
