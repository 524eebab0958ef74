// Reads and writes the tables of a history file: jobs, their findings and their details. A detail
// is a job's full status with its step times. Rows hold encoded protobuf messages.
#ifndef GRADSYNC_SERVER_HISTORY_STORE_H_
#define GRADSYNC_SERVER_HISTORY_STORE_H_

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "gradsync/v1/admin.pb.h"
#include "server/core/base/effects.h"
#include "server/history/database.h"

namespace gradsync::server {

inline constexpr std::int64_t kSchemaVersion = 1;
inline constexpr const char* kHistoryFile = "history.db";

// A job is deleted `days` after it was last seen, or once `jobs` later ones have ended.
struct Retention {
  std::uint32_t days = 30;
  std::uint32_t jobs = 10'000;
};

// The key that identifies and orders a finding within its job. It is the finding's number, except
// that the finding which stopped the job has a fixed, last key. A reconnecting rank can bring that
// finding to a restarted coordinator, which gives it a new number, and it must not be stored twice.
std::int64_t FindingKey(const v1::Finding& finding);

// One connection to a history file. Not thread-safe. A call fails with DATA_LOSS if the file is
// damaged.
class Store {
 public:
  // These open the history file in `directory`. Both fail with FAILED_PRECONDITION if the file has
  // another version of the format, or belongs to another program. If the file has no tables,
  // ForWriting() creates them and ForReading() fails with NOT_FOUND.
  static absl::StatusOr<Store> ForWriting(const std::filesystem::path& directory);
  static absl::StatusOr<Store> ForReading(const std::filesystem::path& directory);

  // Writes `records` in one transaction. `run` identifies this start of the coordinator, and grows
  // with each start. A job keeps one detail for each run, so a detail replaces the job's earlier
  // detail of the same run.
  absl::Status Write(std::span<const HistoryRecord> records, std::int64_t run);
  // Deletes the jobs that are past `retention` at the time `unix_ms`, with their findings and
  // details.
  absl::Status Prune(const Retention& retention, std::int64_t unix_ms);

  // The jobs whose id or name is `job`, or all jobs if `job` is empty, oldest first. Unless `last`
  // is zero, only the `last` most recently seen are returned.
  absl::StatusOr<std::vector<v1::JobSummary>> Jobs(const std::string& job, std::uint32_t last);
  // The jobs that were live when they were last written.
  absl::StatusOr<std::vector<HistoryRecord>> LiveJobs();
  // The findings of the job with this id, in the order of FindingKey().
  absl::StatusOr<std::vector<v1::Finding>> Findings(const std::string& id);
  // The details of the job with this id, one for each run other than `except_run`, oldest first.
  absl::StatusOr<std::vector<v1::GetJobResponse>> Details(const std::string& id,
                                                          std::int64_t except_run);

 private:
  explicit Store(Database database) : database_(std::move(database)) {}

  absl::Status WriteOne(const HistoryRecord& record, std::int64_t run);

  Database database_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_HISTORY_STORE_H_
