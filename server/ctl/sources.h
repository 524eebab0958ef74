// The sources of gradsyncctl's answers: running coordinators, and the data directories of launches
// that have ended.
#ifndef GRADSYNC_SERVER_CTL_SOURCES_H_
#define GRADSYNC_SERVER_CTL_SOURCES_H_

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/ctl/options.h"
#include "server/ctl/remote_admin.h"
#include "server/service/admin.h"

namespace gradsync::server {

// The coordinator that `options` names. If it names none, this user's running coordinators on this
// host, of which there may be none.
absl::StatusOr<std::vector<Endpoint>> FindEndpoints(const CtlOptions& options);

// The error for when there is nothing to ask.
absl::Status NoCoordinator();

// Puts a question to several sources and combines their answers. Not thread-safe.
class Sources {
 public:
  // Which of this user's ended launches to include when the options name no source. kAll includes
  // them all. kRunningOrLatest includes none while any coordinator runs, and otherwise only the
  // latest.
  enum class Scope : std::uint8_t { kAll, kRunningOrLatest };

  struct Job {
    v1::JobSummary summary;
    // The source that knows this job. The Sources object owns it.
    Admin* source;
  };

  // Finds the sources that `options` selects. Fails if there are none.
  static absl::StatusOr<Sources> Find(const CtlOptions& options, Scope scope);

  // Makes `call` on every source, and returns each successful answer with its source. Fails only if
  // every source fails. Other failures are added to problems(), except for NOT_FOUND, which only
  // means that a source does not know the job.
  template <typename Request, typename Response>
  absl::StatusOr<std::vector<std::pair<Admin*, Response>>> Ask(
      absl::StatusOr<Response> (Admin::*call)(const Request&), const Request& request) {
    std::vector<std::pair<Admin*, Response>> answers;
    std::vector<absl::Status> failures;
    for (const std::unique_ptr<Admin>& source : sources_) {
      absl::StatusOr<Response> answer = (*source.*call)(request);
      if (answer.ok()) {
        answers.emplace_back(source.get(), *std::move(answer));
      } else {
        failures.push_back(answer.status());
      }
    }
    if (absl::Status status = HandleFailures(!answers.empty(), std::move(failures)); !status.ok())
      return status;
    return answers;
  }

  // The jobs with the id or name `job`, or all if it is empty, oldest first. Includes every live
  // job, but only the `last` most recent ended ones.
  absl::StatusOr<std::vector<Job>> Jobs(const std::string& job, std::uint32_t last);

  // The job whose id is `job`. Otherwise, among the jobs of that name, or all jobs if `job` is
  // empty, the live one or else the latest. Fails if several of those are running.
  absl::StatusOr<Job> OneJob(const std::string& job);

  // Adds a coordinator's report on its history to problems(), unless the report is empty.
  void NoteHistoryProblem(const std::string& problem);
  // Problems that did not prevent an answer. The caller prints them to standard error.
  const std::vector<std::string>& problems() const { return problems_; }

 private:
  // If no source `answered`, returns one of `failures`, preferring any other error to NOT_FOUND.
  // Adds the rest to problems(), as Ask() describes.
  absl::Status HandleFailures(bool answered, std::vector<absl::Status> failures);

  std::vector<std::unique_ptr<Admin>> sources_;
  std::vector<std::string> problems_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CTL_SOURCES_H_
