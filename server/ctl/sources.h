// Whom gradsyncctl asks: coordinators, and the history of those that have ended.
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

// The one that `options` names, or else this user's on this host, if any.
absl::StatusOr<std::vector<Endpoint>> FindEndpoints(const CtlOptions& options);

absl::Status NoCoordinator();

class Sources {
 public:
  // How much of the history of this user's launches is wanted.
  enum class Scope : std::uint8_t { kAll, kRunningOrLatest };

  struct Job {
    v1::JobSummary summary;
    Admin* source;
  };

  // Fails if there is none.
  static absl::StatusOr<Sources> Find(const CtlOptions& options, Scope scope);

  // The answers of those that know the job. Fails only if none does; other failures become
  // problems().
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

  // The live jobs and the `last` others that `job` chooses, oldest first.
  absl::StatusOr<std::vector<Job>> Jobs(const std::string& job, std::uint32_t last);

  // The job with that id, or else the live one, or else the latest. Fails if several are live.
  absl::StatusOr<Job> OneJob(const std::string& job);

  void NoteHistoryProblem(const std::string& problem);
  // What went wrong beside the answers, for standard error.
  const std::vector<std::string>& problems() const { return problems_; }

 private:
  absl::Status HandleFailures(bool answered, std::vector<absl::Status> failures);

  std::vector<std::unique_ptr<Admin>> sources_;
  std::vector<std::string> problems_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CTL_SOURCES_H_
