// The calls that operators make, as a C++ interface that does not depend on gRPC.
#ifndef GRADSYNC_SERVER_SERVICE_ADMIN_H_
#define GRADSYNC_SERVER_SERVICE_ADMIN_H_

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "gradsync/v1/admin.pb.h"

namespace gradsync::server {

// admin.proto gives each call's contract. LocalAdmin answers in this process, and gradsyncctl has
// an implementation that calls a coordinator over gRPC.
class Admin {
 public:
  virtual ~Admin() = default;

  virtual absl::StatusOr<v1::GetStatusResponse> GetStatus(const v1::GetStatusRequest& request) = 0;
  virtual absl::StatusOr<v1::ListJobsResponse> ListJobs(const v1::ListJobsRequest& request) = 0;
  virtual absl::StatusOr<v1::GetJobResponse> GetJob(const v1::GetJobRequest& request) = 0;
  virtual absl::StatusOr<v1::ListFindingsResponse> ListFindings(
      const v1::ListFindingsRequest& request) = 0;
  virtual absl::StatusOr<v1::GetStacksResponse> GetStacks(const v1::GetStacksRequest& request) = 0;
  virtual absl::StatusOr<v1::AbortJobResponse> AbortJob(const v1::AbortJobRequest& request) = 0;
};

// Orders jobs that share a name, so that the greatest is the one that an operator means by the
// name: a live job, or else the one that started last.
inline bool IsLessCurrent(const v1::JobSummary& left, const v1::JobSummary& right) {
  if (left.live() != right.live()) return right.live();
  return std::pair(left.started_unix_ms(), left.generation()) <
         std::pair(right.started_unix_ms(), right.generation());
}

// Removes from `jobs` all ended jobs but the `last` most recent, or none if `last` is zero. Then
// sorts `jobs` by when they started.
inline void KeepLatest(std::uint32_t last, std::vector<v1::JobSummary>& jobs) {
  std::ranges::stable_sort(jobs, IsLessCurrent);
  const auto ended = std::ranges::count(jobs, false, &v1::JobSummary::live);
  if (last != 0 && ended > last) jobs.erase(jobs.begin(), jobs.begin() + (ended - last));
  std::ranges::stable_sort(jobs, {}, &v1::JobSummary::started_unix_ms);
}

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_SERVICE_ADMIN_H_
