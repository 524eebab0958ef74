// The tables of a history file. docs/operations.md gives the format.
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

struct Retention {
  std::uint32_t days = 30;
  std::uint32_t jobs = 10'000;
};

// Orders a job's findings, and tells which are the same. A stop keeps its key when a returning rank
// brings it to another coordinator, which numbers it anew.
std::int64_t FindingKey(const v1::Finding& finding);

// Not thread-safe. DATA_LOSS means that the file is damaged.
class Store {
 public:
  // Both refuse a newer format, or another program's file, with FAILED_PRECONDITION.
  static absl::StatusOr<Store> ForWriting(const std::filesystem::path& directory);
  static absl::StatusOr<Store> ForReading(const std::filesystem::path& directory);

  // In one transaction. A detail replaces the job's last one of the same `run`, which is a number
  // that grows with each start of a coordinator.
  absl::Status Write(std::span<const Record> records, std::int64_t run);
  absl::Status Prune(const Retention& retention, std::int64_t unix_ms);

  // The `last` jobs, or all for zero, that have `job` as their id or name; any, if it is empty.
  // Oldest first.
  absl::StatusOr<std::vector<v1::JobSummary>> Jobs(const std::string& job, std::uint32_t last);
  // Those that were live when they were last written.
  absl::StatusOr<std::vector<Record>> LiveJobs();
  absl::StatusOr<std::vector<v1::Finding>> Findings(const std::string& id);
  // One for each run but `except_run`, oldest first.
  absl::StatusOr<std::vector<v1::GetJobResponse>> Details(const std::string& id,
                                                          std::int64_t except_run);

 private:
  explicit Store(Database database) : database_(std::move(database)) {}

  absl::Status WriteOne(const Record& record, std::int64_t run);

  Database database_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_HISTORY_STORE_H_
