#include "server/ctl/commands.h"

#include <cerrno>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/json.h"
#include "common/status_macros.h"
#include "common/text.h"
#include "server/ctl/dashboard.h"
#include "server/ctl/job_table.h"
#include "server/ctl/output.h"
#include "server/ctl/sources.h"
#include "server/ctl/status_text.h"
#include "server/ctl/trace.h"
#include "server/ctl/watch.h"

namespace gradsync::server {
namespace {

using Output = absl::StatusOr<std::string>;

template <typename Request>
Request RequestFor(const std::string& job) {
  Request request;
  request.set_job(job);
  return request;
}

std::string NameOfJob(const v1::JobSummary& job) {
  return NameJob(job.name(), job.generation(), job.id());
}

Output JobsCommand(const CtlOptions& options, Sources& sources) {
  GRADSYNC_ASSIGN_OR_RETURN(const auto jobs, sources.Jobs(options.job, options.last));
  v1::ListJobsResponse list;
  for (const Sources::Job& job : jobs) *list.add_jobs() = job.summary;
  if (!sources.problems().empty()) list.set_history_problem(sources.problems().back());
  return options.json ? AsJson(list, /*indented=*/true) : RenderJobs(list);
}

Output StatusCommand(const CtlOptions& options, Sources& sources) {
  GRADSYNC_ASSIGN_OR_RETURN(
      const auto answers,
      sources.Ask(&Admin::GetStatus, RequestFor<v1::GetStatusRequest>(options.job)));
  v1::StatusReport report;
  std::string text;
  for (const auto& [source, status] : answers) {
    sources.NoteHistoryProblem(status.history_problem());
    *report.add_coordinators() = status;
    if (!options.json) absl::StrAppend(&text, text.empty() ? "" : "\n", RenderStatus(status));
  }
  return options.json ? AsJson(report, /*indented=*/true) : text;
}

Output FindingsCommand(const CtlOptions& options, Sources& sources) {
  GRADSYNC_ASSIGN_OR_RETURN(
      const auto answers,
      sources.Ask(&Admin::ListFindings, RequestFor<v1::ListFindingsRequest>(options.job)));
  v1::ListFindingsResponse list;
  for (const auto& [source, answer] : answers) list.MergeFrom(answer);
  if (!options.json) return RenderFindings(list);
  std::string lines;
  for (const v1::FindingRecord& finding : list.findings())
    absl::StrAppend(&lines, AsJson(finding), "\n");
  return lines;
}

Output StacksCommand(const CtlOptions& options, Sources& sources) {
  GRADSYNC_ASSIGN_OR_RETURN(const Sources::Job job, sources.OneJob(options.job));
  GRADSYNC_ASSIGN_OR_RETURN(
      const auto stacks, job.source->GetStacks(RequestFor<v1::GetStacksRequest>(job.summary.id())));
  return options.json ? AsJson(stacks, /*indented=*/true)
                      : absl::StrCat(NameOfJob(job.summary), "\n", RenderStacks(stacks));
}

Output AbortCommand(const CtlOptions& options, Sources& sources) {
  GRADSYNC_ASSIGN_OR_RETURN(const Sources::Job job, sources.OneJob(options.job));
  auto request = RequestFor<v1::AbortJobRequest>(job.summary.id());
  request.set_reason(options.reason);
  GRADSYNC_ASSIGN_OR_RETURN(const auto aborted, job.source->AbortJob(request));
  return options.json ? AsJson(aborted, /*indented=*/true)
                      : absl::StrCat("stopped ", NameOfJob(job.summary), "\n");
}

Output TraceCommand(const CtlOptions& options, Sources& sources) {
  GRADSYNC_ASSIGN_OR_RETURN(const Sources::Job job, sources.OneJob(options.job));
  GRADSYNC_ASSIGN_OR_RETURN(const auto detail,
                            job.source->GetJob(RequestFor<v1::GetJobRequest>(job.summary.id())));
  if (detail.timelines().empty()) {
    return absl::FailedPreconditionError(NameOfJob(job.summary) +
                                         " has no recorded steps to trace");
  }
  if (options.output == "-") return RenderTrace(detail);
  const std::string path = options.output.empty()
                               ? absl::StrCat("gradsync-", job.summary.id(), ".json")
                               : options.output;
  std::ofstream file(path);
  file << RenderTrace(detail) << std::flush;
  if (!file) return absl::ErrnoToStatus(errno, "cannot write " + Printable(path));
  if (options.json) return absl::StrCat(R"({"file":)", AsJsonString(path), "}\n");
  return absl::StrCat("wrote ", Printable(path), "; open it at https://ui.perfetto.dev\n");
}

absl::Status CheckAllHealth(const CtlOptions& options) {
  GRADSYNC_ASSIGN_OR_RETURN(const std::vector<Endpoint> endpoints, FindEndpoints(options));
  if (endpoints.empty()) return NoCoordinator();
  for (const Endpoint& endpoint : endpoints) GRADSYNC_RETURN_IF_ERROR(CheckHealth(endpoint));
  return absl::OkStatus();
}

absl::Status HealthCommand(const CtlOptions& options) {
  absl::Status health = CheckAllHealth(options);
  if (options.json) {
    health.Update(Print(absl::StrCat(R"({"serving":)", health.ok() ? "true" : "false", "}\n")));
  } else if (health.ok()) {
    health = Print("serving\n");
  }
  return health;
}

}  // namespace

absl::Status RunCommand(const CtlOptions& options) {
  if (options.command == "watch") return Watch(options);
  if (options.command == "dashboard") return ServeDashboard(options);
  if (options.command == "health") return HealthCommand(options);
  const std::map<std::string, Output (*)(const CtlOptions&, Sources&)> commands = {
      {"jobs", JobsCommand},     {"status", StatusCommand}, {"findings", FindingsCommand},
      {"stacks", StacksCommand}, {"abort", AbortCommand},   {"trace", TraceCommand}};
  // `status` and `findings` print a lot for each job, so they leave out older launches unless a job
  // is named.
  const bool only_current =
      options.job.empty() && (options.command == "status" || options.command == "findings");
  GRADSYNC_ASSIGN_OR_RETURN(Sources sources,
                            Sources::Find(options, only_current ? Sources::Scope::kRunningOrLatest
                                                                : Sources::Scope::kAll));
  const Output output = commands.at(options.command)(options, sources);
  for (const std::string& problem : sources.problems()) PrintError(problem);
  return output.ok() ? Print(*output) : output.status();
}

}  // namespace gradsync::server
