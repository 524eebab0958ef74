#include "server/ctl/sources.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "common/status_macros.h"
#include "common/text.h"
#include "server/history/directory.h"
#include "server/os/registry.h"
#include "server/service/local_admin.h"

namespace gradsync::server {
namespace {

Endpoint EndpointOf(const LocalCoordinator& local, const CtlOptions& options) {
  return {local.address, local.admin_token.empty() ? options.admin_token : local.admin_token,
          local.tls ? options.tls : TlsFiles()};
}

// Whether `address` is the address of `local`. Only then may the token from `local`'s registry
// entry be sent to it.
bool Reaches(const std::string& address, const LocalCoordinator& local) {
  return absl::StrReplaceAll(address, {{"localhost:", "127.0.0.1:"}}) ==
         absl::StrReplaceAll(local.address, {{"localhost:", "127.0.0.1:"}});
}

bool HasHistory(const std::filesystem::path& directory) {
  std::error_code error;
  // If the check itself fails, assume that there is a file, so that reading it reports the reason.
  return std::filesystem::exists(directory / kHistoryFile, error) || error;
}

std::vector<std::filesystem::path> EndedLaunches() {
  const auto root = LaunchHistoryRoot();
  if (!root) return {};
  std::vector<std::filesystem::path> launches = Launches(*root);
  std::erase_if(launches,
                [](const auto& launch) { return IsLocked(launch) || !HasHistory(launch); });
  return launches;
}

}  // namespace

absl::StatusOr<std::vector<Endpoint>> FindEndpoints(const CtlOptions& options) {
  const absl::StatusOr<std::vector<LocalCoordinator>> locals = LocalCoordinators(DefaultRegistry());
  std::vector<Endpoint> endpoints;
  if (options.coordinator.empty()) {
    GRADSYNC_RETURN_IF_ERROR(locals.status());
    for (const LocalCoordinator& local : *locals) endpoints.push_back(EndpointOf(local, options));
    return endpoints;
  }
  Endpoint& named =
      endpoints.emplace_back(Endpoint{options.coordinator, options.admin_token, options.tls});
  for (const LocalCoordinator& local : locals.value_or(std::vector<LocalCoordinator>())) {
    if (named.admin_token.empty() && Reaches(named.address, local)) {
      named.admin_token = local.admin_token;
    }
  }
  return endpoints;
}

absl::Status NoCoordinator() {
  return absl::NotFoundError(
      "you have no coordinator running on this host; name one with --coordinator HOST:PORT");
}

absl::StatusOr<Sources> Sources::Find(const CtlOptions& options, Scope scope) {
  Sources found;
  if (!options.data_dir.empty()) {
    if (!HasHistory(options.data_dir)) {
      return absl::NotFoundError(
          absl::StrCat(Printable(options.data_dir), " has no ", kHistoryFile));
    }
    found.sources_.push_back(std::make_unique<LocalAdmin>(options.data_dir));
    return found;
  }
  GRADSYNC_ASSIGN_OR_RETURN(const std::vector<Endpoint> endpoints, FindEndpoints(options));
  if (options.coordinator.empty() && (scope == Scope::kAll || endpoints.empty())) {
    for (const std::filesystem::path& launch : EndedLaunches()) {
      if (scope != Scope::kAll) found.sources_.clear();
      found.sources_.push_back(std::make_unique<LocalAdmin>(launch));
    }
  }
  for (const Endpoint& endpoint : endpoints) {
    GRADSYNC_ASSIGN_OR_RETURN(found.sources_.emplace_back(), Dial(endpoint));
  }
  if (found.sources_.empty()) return NoCoordinator();
  return found;
}

absl::Status Sources::HandleFailures(bool answered, std::vector<absl::Status> failures) {
  std::ranges::stable_partition(failures, absl::IsNotFound);
  absl::Status outcome;
  if (!answered) {
    outcome = failures.back();
    failures.pop_back();
  }
  for (const absl::Status& failure : failures) {
    if (!absl::IsNotFound(failure)) problems_.emplace_back(failure.message());
  }
  return outcome;
}

void Sources::NoteHistoryProblem(const std::string& problem) {
  if (!problem.empty()) problems_.push_back(Printable(problem));
}

absl::StatusOr<std::vector<Sources::Job>> Sources::Jobs(const std::string& job,
                                                        std::uint32_t last) {
  v1::ListJobsRequest request;
  request.set_job(job);
  request.set_last(last);
  GRADSYNC_ASSIGN_OR_RETURN(const auto answers, Ask(&Admin::ListJobs, request));
  std::vector<v1::JobSummary> summaries;
  std::map<std::string, Admin*> source_by_id;
  for (const auto& [source, answer] : answers) {
    NoteHistoryProblem(answer.history_problem());
    for (const v1::JobSummary& summary : answer.jobs()) {
      if (source_by_id.emplace(summary.id(), source).second) summaries.push_back(summary);
    }
  }
  KeepLatest(last, summaries);
  std::vector<Job> jobs;
  jobs.reserve(summaries.size());
  for (const v1::JobSummary& summary : summaries)
    jobs.push_back({summary, source_by_id[summary.id()]});
  return jobs;
}

absl::StatusOr<Sources::Job> Sources::OneJob(const std::string& job) {
  GRADSYNC_ASSIGN_OR_RETURN(const std::vector<Job> jobs, Jobs(job, 1));
  if (jobs.empty()) return absl::NotFoundError("there is no job yet");
  std::vector<std::string> running;
  for (const Job& each : jobs) {
    if (each.summary.id() == job) return each;
    if (each.summary.state() != v1::JOB_STATE_RUNNING) continue;
    running.push_back(absl::StrCat(Printable(each.summary.id()), " ", Quote(each.summary.name())));
  }
  if (running.size() > 1) {
    return absl::FailedPreconditionError("several jobs are running, so give an id: " +
                                         absl::StrJoin(running, ", "));
  }
  return *std::ranges::max_element(jobs, IsLessCurrent, &Job::summary);
}

}  // namespace gradsync::server
