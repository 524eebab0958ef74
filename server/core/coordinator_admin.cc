// The methods of Coordinator that serve operators.

#include <string>
#include <vector>

#include "common/status_macros.h"
#include "server/core/coordinator.h"
#include "server/core/job/job.h"
#include "server/core/job/status.h"

namespace gradsync::server {

absl::StatusOr<Job*> Coordinator::Find(const std::string& id) const {
  for (const auto& [number, job] : jobs_) {
    if (job->public_id() == id) return job.get();
  }
  return NoSuchJob(id);
}

v1::GetStatusResponse Coordinator::Status(const std::string& job) const {
  v1::GetStatusResponse response;
  for (const auto& [id, each] : jobs_) {
    if (FilterSelects(job, each->public_id(), each->key().name())) {
      *response.add_jobs() = each->Status(clock_);
    }
  }
  return response;
}

std::vector<v1::JobSummary> Coordinator::Summaries(const std::string& job) const {
  std::vector<v1::JobSummary> summaries;
  for (const auto& [id, each] : jobs_) {
    if (FilterSelects(job, each->public_id(), each->key().name())) {
      summaries.push_back(each->Summary(clock_));
    }
  }
  return summaries;
}

absl::StatusOr<v1::GetJobResponse> Coordinator::Detail(const std::string& id) const {
  GRADSYNC_ASSIGN_OR_RETURN(const Job* found, Find(id));
  return found->Detail(clock_);
}

HistoryRecord Coordinator::SnapshotOf(const Job& job) const {
  HistoryRecord record = job.NewRecord(clock_);
  record.detail = job.Detail(clock_);
  return record;
}

absl::StatusOr<HistoryRecord> Coordinator::Snapshot(const std::string& id) const {
  GRADSYNC_ASSIGN_OR_RETURN(const Job* found, Find(id));
  return SnapshotOf(*found);
}

absl::StatusOr<v1::JobSummary> Coordinator::Abort(const std::string& id, const std::string& reason,
                                                  Effects& effects) {
  GRADSYNC_ASSIGN_OR_RETURN(Job* const found, Find(id));
  GRADSYNC_RETURN_IF_ERROR(found->Abort(reason, clock_, effects));
  return found->Summary(clock_);
}

void Coordinator::DescribeFindings(const std::string& id, v1::JobStatus& status) const {
  if (const absl::StatusOr<Job*> found = Find(id); found.ok())
    (*found)->finding_log().Describe(status);
}

absl::Status Coordinator::RequestStacks(const std::string& id, Effects& effects) {
  GRADSYNC_ASSIGN_OR_RETURN(Job* const found, Find(id));
  found->RequestStacks(effects);
  return absl::OkStatus();
}

bool Coordinator::AwaitsStacks(const std::string& id) const {
  const absl::StatusOr<Job*> found = Find(id);
  return found.ok() && (*found)->AwaitsStacks(clock_);
}

absl::StatusOr<v1::GetStacksResponse> Coordinator::Stacks(const std::string& id) const {
  GRADSYNC_ASSIGN_OR_RETURN(const Job* found, Find(id));
  return found->Stacks(clock_);
}

}  // namespace gradsync::server
