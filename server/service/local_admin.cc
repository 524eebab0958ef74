#include "server/service/local_admin.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <map>
#include <ranges>
#include <set>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/finding_text.h"
#include "common/status_macros.h"
#include "common/text.h"
#include "server/core/job/status.h"
#include "server/history/directory.h"

namespace gradsync::server {
namespace {

constexpr std::chrono::seconds kLongestWaitForStacks{3};
constexpr std::chrono::milliseconds kStackPoll{20};
constexpr std::size_t kMaxFindingsBytes = 32U << 20U;

// For a job that outlived a restart of its coordinator, puts the steps that the earlier coordinator
// saw before those in `detail`.
void PrependTimelines(const v1::GetJobResponse& earlier, v1::GetJobResponse& detail) {
  for (const v1::Timeline& before : earlier.timelines()) {
    auto& timelines = *detail.mutable_timelines();
    const auto same = std::ranges::find_if(timelines, [&](const v1::Timeline& timeline) {
      return timeline.group() == before.group() &&
             std::ranges::equal(timeline.ranks(), before.ranks());
    });
    if (same == timelines.end()) {
      *timelines.Add() = before;
      continue;
    }
    auto overview = before.overview();
    overview.MergeFrom(same->overview());
    *same->mutable_overview() = std::move(overview);
  }
}

}  // namespace

LocalAdmin::LocalAdmin(std::string address, Dispatcher& dispatcher, History* history)
    : address_(std::move(address)), dispatcher_(&dispatcher), history_(history) {}

LocalAdmin::LocalAdmin(std::filesystem::path directory)
    : address_(directory.string()), directory_(std::move(directory)) {}

absl::Status LocalAdmin::Read(const std::function<absl::Status(Store&)>& read) {
  if (history_ != nullptr) history_->Read(read);
  if (directory_.empty()) return absl::OkStatus();
  absl::StatusOr<Store> store = Store::ForReading(directory_);
  if (absl::IsNotFound(store.status())) return absl::OkStatus();
  absl::Status status = store.ok() ? read(*store) : store.status();
  if (status.ok()) return status;
  return absl::UnavailableError(
      absl::StrCat("cannot read the history in ", Printable(address_), ": ", status.message()));
}

std::string LocalAdmin::HistoryProblem() const {
  return history_ == nullptr ? "" : history_->problem();
}

absl::StatusOr<std::vector<v1::JobSummary>> LocalAdmin::Jobs(const std::string& job,
                                                             std::uint32_t last) {
  std::vector<v1::JobSummary> stored;
  GRADSYNC_RETURN_IF_ERROR(Read([&](Store& store) {
    // `last` counts only ended jobs, but the store's limit counts live ones too, so ask for more.
    GRADSYNC_ASSIGN_OR_RETURN(stored, store.Jobs(job, last == 0 ? 0 : last + Limits().jobs));
    return absl::OkStatus();
  }));
  // Read memory after the store. In the other order, a job that began between the two reads would
  // be live in the store but missing from memory, and so be shown as interrupted.
  std::vector<v1::JobSummary> jobs;
  if (dispatcher_ != nullptr) {
    jobs = dispatcher_->Inspect([&](const Coordinator& core) { return core.Summaries(job); });
  }
  std::set<std::string> in_memory;
  for (const v1::JobSummary& each : jobs) in_memory.insert(each.id());
  const bool served_elsewhere = !directory_.empty() && IsLocked(directory_);
  for (v1::JobSummary& each : stored) {
    if (in_memory.contains(each.id())) continue;
    if (each.live() && !served_elsewhere) {
      each.set_live(false);
      if (each.state() == v1::JOB_STATE_RUNNING) each.set_state(v1::JOB_STATE_INTERRUPTED);
    }
    jobs.push_back(std::move(each));
  }
  if (jobs.empty() && !job.empty()) return NoSuchJob(job);
  KeepLatest(last, jobs);
  return jobs;
}

absl::StatusOr<v1::JobSummary> LocalAdmin::OneJob(const std::string& job) {
  if (job.empty()) return absl::InvalidArgumentError("the request names no job");
  GRADSYNC_ASSIGN_OR_RETURN(const std::vector<v1::JobSummary> jobs, Jobs(job, 1));
  const auto by_id = std::ranges::find(jobs, job, &v1::JobSummary::id);
  return by_id != jobs.end() ? *by_id : *std::ranges::max_element(jobs, IsLessCurrent);
}

absl::StatusOr<v1::JobSummary> LocalAdmin::LiveJob(const std::string& job) {
  GRADSYNC_ASSIGN_OR_RETURN(v1::JobSummary found, OneJob(job));
  if (!found.live()) return NotRunning(found.name(), found.state());
  if (dispatcher_ != nullptr) return found;
  return absl::FailedPreconditionError("this needs the job's coordinator, not its data directory");
}

absl::Status LocalAdmin::CompleteFindings(v1::JobStatus& job) {
  std::map<std::int64_t, v1::Finding> by_key;
  GRADSYNC_RETURN_IF_ERROR(Read([&](Store& store) {
    GRADSYNC_ASSIGN_OR_RETURN(std::vector<v1::Finding> stored, store.Findings(job.summary().id()));
    for (v1::Finding& finding : stored) by_key[FindingKey(finding)].Swap(&finding);
    return absl::OkStatus();
  }));
  for (v1::Finding& finding : *job.mutable_findings()) {
    v1::Finding& kept = by_key[FindingKey(finding)];
    if (kept.count() < finding.count()) kept = std::move(finding);
  }
  job.clear_findings();
  for (auto& [key, finding] : by_key) *job.add_findings() = std::move(finding);
  return absl::OkStatus();
}

absl::StatusOr<v1::GetStatusResponse> LocalAdmin::GetStatus(const v1::GetStatusRequest& request) {
  v1::GetStatusResponse response;
  if (dispatcher_ != nullptr) {
    response =
        dispatcher_->Inspect([&](const Coordinator& core) { return core.Status(request.job()); });
    response.set_pid(getpid());
    for (v1::JobStatus& job : *response.mutable_jobs())
      GRADSYNC_RETURN_IF_ERROR(CompleteFindings(job));
  }
  if (response.jobs().empty() && (dispatcher_ == nullptr || !request.job().empty())) {
    GRADSYNC_ASSIGN_OR_RETURN(const auto jobs, Jobs(request.job(), kEndedJobsKept));
    for (const v1::JobSummary& job : jobs) {
      v1::GetJobRequest one;
      one.set_job(job.id());
      GRADSYNC_ASSIGN_OR_RETURN(v1::GetJobResponse detail, GetJob(one));
      *response.add_jobs() = std::move(*detail.mutable_job());
    }
  }
  response.set_address(address_);
  response.set_history_problem(HistoryProblem());
  return response;
}

absl::StatusOr<v1::ListJobsResponse> LocalAdmin::ListJobs(const v1::ListJobsRequest& request) {
  GRADSYNC_ASSIGN_OR_RETURN(const auto jobs, Jobs(request.job(), request.last()));
  v1::ListJobsResponse response;
  response.mutable_jobs()->Add(jobs.begin(), jobs.end());
  response.set_history_problem(HistoryProblem());
  return response;
}

absl::StatusOr<v1::GetJobResponse> LocalAdmin::GetJob(const v1::GetJobRequest& request) {
  GRADSYNC_ASSIGN_OR_RETURN(const v1::JobSummary job, OneJob(request.job()));
  absl::StatusOr<v1::GetJobResponse> current = NoSuchJob(job.id());
  if (dispatcher_ != nullptr) {
    current = dispatcher_->Inspect([&](const Coordinator& core) { return core.Detail(job.id()); });
  }
  std::vector<v1::GetJobResponse> runs;
  GRADSYNC_RETURN_IF_ERROR(Read([&](Store& store) {
    GRADSYNC_ASSIGN_OR_RETURN(runs, store.Details(job.id(), current.ok() ? history_->run() : 0));
    return absl::OkStatus();
  }));
  v1::GetJobResponse detail;
  if (current.ok()) {
    detail = *std::move(current);
  } else {
    if (!runs.empty()) {
      detail = std::move(runs.back());
      runs.pop_back();
    }
    // The stored summary is written more often than the stored detail, so prefer it to the detail's
    // copy.
    detail.mutable_job()->clear_summary();
    detail.mutable_job()->MergeFrom(StatusOf(job));
  }
  for (auto& run : std::views::reverse(runs)) PrependTimelines(run, detail);
  GRADSYNC_RETURN_IF_ERROR(CompleteFindings(*detail.mutable_job()));
  return detail;
}

absl::StatusOr<v1::ListFindingsResponse> LocalAdmin::ListFindings(
    const v1::ListFindingsRequest& request) {
  GRADSYNC_ASSIGN_OR_RETURN(const auto jobs, Jobs(request.job(), 0));
  v1::ListFindingsResponse response;
  std::size_t bytes = 0;
  for (auto job = jobs.rbegin(); job != jobs.rend() && bytes < kMaxFindingsBytes; ++job) {
    if (job->findings() == 0) continue;
    v1::JobStatus status = StatusOf(*job);
    if (dispatcher_ != nullptr) {
      dispatcher_->Inspect(
          [&](const Coordinator& core) { core.DescribeFindings(job->id(), status); });
    }
    GRADSYNC_RETURN_IF_ERROR(CompleteFindings(status));
    for (const v1::Finding& finding : std::views::reverse(status.findings())) {
      v1::FindingRecord& record = *response.add_findings() =
          RecordOf(finding, job->name(), job->generation());
      record.set_job_id(job->id());
      bytes += record.ByteSizeLong();
    }
  }
  std::reverse(response.mutable_findings()->pointer_begin(),
               response.mutable_findings()->pointer_end());
  return response;
}

absl::StatusOr<v1::GetStacksResponse> LocalAdmin::GetStacks(const v1::GetStacksRequest& request) {
  GRADSYNC_ASSIGN_OR_RETURN(const v1::JobSummary job, LiveJob(request.job()));
  GRADSYNC_RETURN_IF_ERROR(dispatcher_->RequestStacks(job.id()));
  const auto deadline = std::chrono::steady_clock::now() + kLongestWaitForStacks;
  // Sleep before the first check. Even a rank that cannot give a stack replies with its phase, and
  // that reply needs a moment to arrive.
  do {
    std::this_thread::sleep_for(kStackPoll);
  } while (
      std::chrono::steady_clock::now() < deadline &&
      dispatcher_->Inspect([&](const Coordinator& core) { return core.AwaitsStacks(job.id()); }));
  return dispatcher_->Inspect([&](const Coordinator& core) { return core.Stacks(job.id()); });
}

absl::StatusOr<v1::AbortJobResponse> LocalAdmin::AbortJob(const v1::AbortJobRequest& request) {
  GRADSYNC_ASSIGN_OR_RETURN(const v1::JobSummary job, LiveJob(request.job()));
  v1::AbortJobResponse response;
  GRADSYNC_ASSIGN_OR_RETURN(*response.mutable_job(),
                            dispatcher_->Abort(job.id(), request.reason()));
  return response;
}

}  // namespace gradsync::server
