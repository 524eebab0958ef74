#include "server/ctl/watch.h"

#include <chrono>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/finding_text.h"
#include "common/json.h"
#include "common/status_macros.h"
#include "server/ctl/job_table.h"
#include "server/ctl/output.h"
#include "server/ctl/sources.h"

namespace gradsync::server {
namespace {

// How many ended jobs each poll asks for. This is meant to exceed the number that can end between
// two polls.
constexpr std::uint32_t kEndedJobsWatched = 256;

auto ProgressOf(const v1::JobSummary& job) {
  return std::tuple(job.state(), job.steps(), job.silent_ranks(), job.findings());
}

class Watcher {
 public:
  explicit Watcher(const CtlOptions& options) : options_(options) {}

  // Prints what has changed since the last poll. Returns whether any watched job may still
  // continue, which includes a job that was live and whose coordinator was interrupted.
  absl::StatusOr<bool> Poll() {
    GRADSYNC_ASSIGN_OR_RETURN(Sources sources, Sources::Find(options_, Sources::Scope::kAll));
    GRADSYNC_ASSIGN_OR_RETURN(const auto jobs, sources.Jobs(options_.job, kEndedJobsWatched));
    for (const std::string& problem : sources.problems()) PrintErrorOnce(problem);
    bool may_continue = false;
    std::map<std::string, Seen> seen;
    for (const Sources::Job& job : jobs) {
      const v1::JobSummary& summary = job.summary;
      Seen& before = seen[summary.id()] = seen_[summary.id()];
      // The first poll skips jobs that have already ended, except the latest that has the given
      // name.
      const bool is_old =
          !has_polled_ && !summary.live() && (options_.job.empty() || &job != &jobs.back());
      if (!is_old && ProgressOf(before.summary) != ProgressOf(summary)) {
        GRADSYNC_RETURN_IF_ERROR(Show(job, before));
        seen_[summary.id()] = before;  // Not to be printed again if this poll fails later.
      }
      before.summary = summary;
      before.was_live = before.was_live || summary.live();
      may_continue = may_continue || summary.live() ||
                     (before.was_live && summary.state() == v1::JOB_STATE_INTERRUPTED);
    }
    seen_ = std::move(seen);
    has_polled_ = true;
    return may_continue;
  }

  void PrintErrorOnce(const std::string& problem) {
    if (printed_errors_.insert(problem).second) PrintError(problem);
  }

  bool has_polled() const { return has_polled_; }

 private:
  struct Seen {
    v1::JobSummary summary;
    // Those printed, by number and severity.
    std::set<std::pair<std::uint32_t, std::string>> findings;
    bool was_live = false;
  };

  absl::Status Show(const Sources::Job& job, Seen& before) const {
    std::string text = options_.json ? absl::StrCat(R"({"job":)", AsJson(job.summary), "}\n")
                                     : RenderProgress(job.summary);
    if (job.summary.findings() != before.summary.findings()) {
      v1::ListFindingsRequest request;
      request.set_job(job.summary.id());
      GRADSYNC_ASSIGN_OR_RETURN(const auto list, job.source->ListFindings(request));
      for (const v1::FindingRecord& finding : list.findings()) {
        if (!before.findings.emplace(finding.number(), finding.severity()).second) continue;
        text += options_.json ? absl::StrCat(R"({"finding":)", AsJson(finding), "}\n")
                              : RenderFinding(finding, "  ");
      }
    }
    return Print(text);
  }

  const CtlOptions& options_;
  std::map<std::string, Seen> seen_;  // By job id.
  std::set<std::string> printed_errors_;
  bool has_polled_ = false;
};

}  // namespace

absl::Status Watch(const CtlOptions& options) {
  Watcher watcher(options);
  while (true) {
    const absl::StatusOr<bool> may_continue = watcher.Poll();
    if (may_continue.ok()) {
      if (!*may_continue && !options.job.empty()) return absl::OkStatus();
    } else if (!watcher.has_polled() || !std::cout ||
               (absl::IsNotFound(may_continue.status()) && !options.job.empty())) {
      return may_continue.status();
    } else {
      watcher.PrintErrorOnce(absl::StrCat(may_continue.status().message(), " Still watching."));
    }
    std::this_thread::sleep_for(std::chrono::seconds(options.interval_seconds));
  }
}

}  // namespace gradsync::server
