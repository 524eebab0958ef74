#include "server/web/pages.h"

#include <cstdint>

#include "absl/strings/numbers.h"
#include "common/json.h"
#include "server/web/assets.h"

namespace gradsync::server {
namespace {

constexpr std::uint32_t kEndedJobsListed = 200;

template <typename Message>
Page JsonPage(const absl::StatusOr<Message>& answer) {
  if (answer.ok()) return {200, "application/json", AsJson(*answer)};
  const int status = absl::IsInvalidArgument(answer.status()) ? 400 : 404;
  return ErrorPage(status, std::string(answer.status().message()));
}

// Step times make up most of the answer for a large job, so keep only those on show: the times of
// the group at index `shown`, either for the whole job or for its last steps.
void KeepShownTimes(int shown, bool whole_job, v1::GetJobResponse& detail) {
  for (int index = 0; index < detail.timelines_size(); ++index) {
    v1::Timeline& timeline = *detail.mutable_timelines(index);
    if (index != shown || whole_job) timeline.clear_recent();
    if (index != shown || !whole_job) timeline.clear_overview();
  }
}

const char* ContentTypeOf(const std::string& name) {
  if (name.ends_with(".js")) return "text/javascript; charset=utf-8";
  if (name.ends_with(".css")) return "text/css; charset=utf-8";
  return name.ends_with(".svg") ? "image/svg+xml" : "text/html; charset=utf-8";
}

}  // namespace

Page ErrorPage(int status, const std::string& message) {
  return {status, "text/plain; charset=utf-8", message + "\n"};
}

Page DashboardPage(PageRequest request, const JobSource& source) {
  const std::string& path = request.path;
  if (path == "/api/jobs") {
    v1::ListJobsRequest latest;
    latest.set_last(kEndedJobsListed);
    return JsonPage(source.list_jobs(latest));
  }
  if (path == "/api/job") {
    v1::GetJobRequest one;
    one.set_job(request.query["job"]);
    absl::StatusOr<v1::GetJobResponse> detail = source.get_job(one);
    int group = 0;
    if (!absl::SimpleAtoi(request.query["group"], &group)) group = 0;
    if (detail.ok()) KeepShownTimes(group, request.query["steps"] == "overview", *detail);
    return JsonPage(detail);
  }
  const std::string name = path.size() <= 1 ? "index.html" : path.substr(1);
  const auto file = DashboardFiles().find(name);
  if (file == DashboardFiles().end()) return ErrorPage(404, "there is no such page");
  return {200, ContentTypeOf(name), std::string(file->second)};
}

}  // namespace gradsync::server
