// Maps the dashboard's URLs to their contents.
#ifndef GRADSYNC_SERVER_WEB_PAGES_H_
#define GRADSYNC_SERVER_WEB_PAGES_H_

#include <functional>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "gradsync/v1/admin.pb.h"

namespace gradsync::server {

struct PageRequest {
  std::string path;
  std::map<std::string, std::string> query;
  std::string authorization;  // The header of that name.
};

struct Page {
  int status;
  std::string content_type;
  std::string body;
};

// A plain-text page with the HTTP status `status`.
Page ErrorPage(int status, const std::string& message);

// Where the dashboard gets its jobs. Each function is as in Admin.
struct JobSource {
  std::function<absl::StatusOr<v1::ListJobsResponse>(const v1::ListJobsRequest&)> list_jobs;
  std::function<absl::StatusOr<v1::GetJobResponse>(const v1::GetJobRequest&)> get_job;
};

// The page for a file of the dashboard, or for /api/jobs or /api/job. The last two give JSON for
// the dashboard, and are not a public interface. The caller must have checked the credentials.
Page DashboardPage(PageRequest request, const JobSource& source);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_WEB_PAGES_H_
