// Answers operators' calls by combining the jobs in a coordinator's memory with those in its
// history. The gRPC and HTTP servers use it, and so does gradsyncctl to read a data directory.
#ifndef GRADSYNC_SERVER_SERVICE_LOCAL_ADMIN_H_
#define GRADSYNC_SERVER_SERVICE_LOCAL_ADMIN_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "server/history/history.h"
#include "server/history/store.h"
#include "server/service/admin.h"
#include "server/service/dispatcher.h"

namespace gradsync::server {

// Thread-safe.
class LocalAdmin final : public Admin {
 public:
  // Answers for the coordinator in this process, which listens at `address`. `dispatcher` and
  // `history` must outlive this object. If `history` is null or cannot be read, answers come from
  // memory alone.
  LocalAdmin(std::string address, Dispatcher& dispatcher, History* history);
  // Answers from the history file in `directory` alone. GetStacks() and AbortJob() then fail.
  explicit LocalAdmin(std::filesystem::path directory);

  absl::StatusOr<v1::GetStatusResponse> GetStatus(const v1::GetStatusRequest& request) override;
  absl::StatusOr<v1::ListJobsResponse> ListJobs(const v1::ListJobsRequest& request) override;
  absl::StatusOr<v1::GetJobResponse> GetJob(const v1::GetJobRequest& request) override;
  absl::StatusOr<v1::ListFindingsResponse> ListFindings(
      const v1::ListFindingsRequest& request) override;
  absl::StatusOr<v1::GetStacksResponse> GetStacks(const v1::GetStacksRequest& request) override;
  absl::StatusOr<v1::AbortJobResponse> AbortJob(const v1::AbortJobRequest& request) override;

 private:
  // Calls `read` on the history file, if there is one. An error is returned only when that file is
  // the sole source of answers.
  absl::Status Read(const std::function<absl::Status(Store&)>& read);
  // The jobs with the id or name `job`, or all if it is empty, cut down as by KeepLatest().
  absl::StatusOr<std::vector<v1::JobSummary>> Jobs(const std::string& job, std::uint32_t last);
  // The job with the id `job`, or else the most current job of that name.
  absl::StatusOr<v1::JobSummary> OneJob(const std::string& job);
  // Like OneJob(), but fails unless the job is live in this process.
  absl::StatusOr<v1::JobSummary> LiveJob(const std::string& job);
  // Merges the job's stored findings into `job`. Of two copies of a finding, the one with the
  // higher count is kept.
  absl::Status CompleteFindings(v1::JobStatus& job);
  std::string HistoryProblem() const;

  const std::string address_;
  Dispatcher* const dispatcher_ = nullptr;
  History* const history_ = nullptr;
  const std::filesystem::path directory_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_SERVICE_LOCAL_ADMIN_H_
