// Answers operators from what is in memory and what is in history, together.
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
  // For a coordinator that listens at `address`. Both must outlive this; `history` may be null. If
  // it fails, answers come from memory alone.
  LocalAdmin(std::string address, Dispatcher& dispatcher, History* history);
  // For a data directory alone.
  explicit LocalAdmin(std::filesystem::path directory);

  absl::StatusOr<v1::GetStatusResponse> GetStatus(const v1::GetStatusRequest& request) override;
  absl::StatusOr<v1::ListJobsResponse> ListJobs(const v1::ListJobsRequest& request) override;
  absl::StatusOr<v1::GetJobResponse> GetJob(const v1::GetJobRequest& request) override;
  absl::StatusOr<v1::ListFindingsResponse> ListFindings(
      const v1::ListFindingsRequest& request) override;
  absl::StatusOr<v1::GetStacksResponse> GetStacks(const v1::GetStacksRequest& request) override;
  absl::StatusOr<v1::AbortJobResponse> AbortJob(const v1::AbortJobRequest& request) override;

 private:
  absl::Status Read(const std::function<absl::Status(Store&)>& read);
  absl::StatusOr<std::vector<v1::JobSummary>> Jobs(const std::string& job, std::uint32_t last);
  absl::StatusOr<v1::JobSummary> OneJob(const std::string& job);
  absl::StatusOr<v1::JobSummary> LiveJob(const std::string& job);
  // Adds the findings that only history has.
  absl::Status CompleteFindings(v1::JobStatus& job);
  std::string HistoryProblem() const;

  const std::string address_;
  Dispatcher* const dispatcher_ = nullptr;
  History* const history_ = nullptr;
  const std::filesystem::path directory_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_SERVICE_LOCAL_ADMIN_H_
