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

// More than can end between two looks.
constexpr std::uint32_t kEndedJobsWatched = 256;

auto ProgressOf(const v1::JobSummary& job) {
  return std::tuple(job.state(), job.steps(), job.silent_ranks(), job.findings());
}

class Watcher {
 public:
  explicit Watcher(const CtlOptions& options) : options_(options) {}

  // Prints what is new, and returns whether any job may yet go on.
  absl::StatusOr<bool> Look() {
    GRADSYNC_ASSIGN_OR_RETURN(Sources sources, Sources::Find(options_, Sources::Reach::kAll));
    GRADSYNC_ASSIGN_OR_RETURN(const auto jobs, sources.Jobs(options_.job, kEndedJobsWatched));
    for (const std::string& problem : sources.problems()) ComplainOnce(problem);
    bool goes_on = false;
    std::map<std::string, Seen> seen;
    for (const Sources::Job& job : jobs) {
      const v1::JobSummary& summary = job.summary;
      Seen& before = seen[summary.id()] = seen_[summary.id()];
      const bool is_old =
          !has_looked_ && !summary.live() && (options_.job.empty() || &job != &jobs.back());
      if (!is_old && ProgressOf(before.summary) != ProgressOf(summary)) {
        GRADSYNC_RETURN_IF_ERROR(Show(job, before));
        seen_[summary.id()] = before;  // In case a later job's source fails.
      }
      before.summary = summary;
      before.was_live = before.was_live || summary.live();
      goes_on = goes_on || summary.live() ||
                (before.was_live && summary.state() == v1::JOB_STATE_INTERRUPTED);
    }
    seen_ = std::move(seen);
    has_looked_ = true;
    return goes_on;
  }

  void ComplainOnce(const std::string& problem) {
    if (complaints_.insert(problem).second) Complain(problem);
  }

  bool has_looked() const { return has_looked_; }

 private:
  struct Seen {
    v1::JobSummary summary;
    std::set<std::pair<std::uint32_t, std::string>> findings;  // Number and severity.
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
  std::map<std::string, Seen> seen_;  // By id.
  std::set<std::string> complaints_;
  bool has_looked_ = false;
};

}  // namespace

absl::Status Watch(const CtlOptions& options) {
  Watcher watcher(options);
  while (true) {
    const absl::StatusOr<bool> goes_on = watcher.Look();
    if (goes_on.ok()) {
      if (!*goes_on && !options.job.empty()) return absl::OkStatus();
    } else if (!watcher.has_looked() || !std::cout ||
               (absl::IsNotFound(goes_on.status()) && !options.job.empty())) {
      return goes_on.status();
    } else {
      watcher.ComplainOnce(absl::StrCat(goes_on.status().message(), " Still watching."));
    }
    std::this_thread::sleep_for(std::chrono::seconds(options.interval_seconds));
  }
}

}  // namespace gradsync::server
