#include "server/history/store.h"

#include <array>

#include "absl/strings/str_cat.h"
#include "common/status_macros.h"

namespace gradsync::server {
namespace {

using Blob = Database::Blob;

constexpr std::int64_t kApplicationId = 0x6773796E;  // "gsyn"
constexpr std::int64_t kStopKey = std::int64_t{1} << 32U;
constexpr std::int64_t kFindingsPerJob = 10'000;
constexpr std::int64_t kRunsPerJob = 8;
constexpr std::int64_t kMillisecondsPerHour = 3'600'000;

constexpr auto kSchema = std::to_array({
    R"(CREATE TABLE jobs (id TEXT PRIMARY KEY, name TEXT NOT NULL, fingerprint TEXT NOT NULL,
         live INTEGER NOT NULL, started_ms INTEGER NOT NULL, last_seen_ms INTEGER NOT NULL,
         summary BLOB NOT NULL))",
    "CREATE INDEX jobs_by_last_seen ON jobs (last_seen_ms)",
    R"(CREATE TABLE findings (job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
         number INTEGER NOT NULL, count INTEGER NOT NULL, finding BLOB NOT NULL,
         PRIMARY KEY (job, number)))",
    R"(CREATE TABLE details (job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
         run INTEGER NOT NULL, detail BLOB NOT NULL, PRIMARY KEY (job, run)))",
});

// Fails unless the file is empty or has this release's format. Returns whether it has tables.
absl::StatusOr<bool> CheckFormat(Database& database) {
  GRADSYNC_ASSIGN_OR_RETURN(const auto tables,
                            database.Integer("SELECT count(*) FROM sqlite_master"));
  if (tables == 0) return false;
  GRADSYNC_ASSIGN_OR_RETURN(const auto application, database.Integer("PRAGMA application_id"));
  if (application != kApplicationId) {
    return absl::FailedPreconditionError("it is another program's database");
  }
  GRADSYNC_ASSIGN_OR_RETURN(const auto version, database.Integer("PRAGMA user_version"));
  if (version == kSchemaVersion) return true;
  return absl::FailedPreconditionError(
      absl::StrCat("its format is version ", version, ", and this release reads ", kSchemaVersion));
}

absl::Status CreateTables(Database& database) {
  for (const char* statement : kSchema) GRADSYNC_RETURN_IF_ERROR(database.Run(statement));
  GRADSYNC_RETURN_IF_ERROR(
      database.Run(absl::StrCat("PRAGMA application_id = ", kApplicationId).c_str()));
  return database.Run(absl::StrCat("PRAGMA user_version = ", kSchemaVersion).c_str());
}

absl::Status ParseStored(const std::string& bytes, google::protobuf::Message& message) {
  if (message.ParseFromString(bytes)) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("a stored ", message.GetTypeName(), " does not parse"));
}

// Runs a query whose only column holds an encoded `Message`, and decodes each row.
template <typename Message>
absl::StatusOr<std::vector<Message>> Select(Database& database, const char* sql,
                                            std::initializer_list<Database::Value> values) {
  std::vector<Message> messages;
  GRADSYNC_RETURN_IF_ERROR(database.Run(sql, values, [&](const Database::Row& row) {
    return ParseStored(row.Bytes(0), messages.emplace_back());
  }));
  return messages;
}

absl::Status WriteFinding(Database& database, const std::string& job, const v1::Finding& finding) {
  return database.Run(R"(INSERT INTO findings VALUES (?1, ?2, ?3, ?4) ON CONFLICT (job, number)
                         DO UPDATE SET count = ?3, finding = ?4 WHERE count < ?3)",
                      {job, FindingKey(finding), static_cast<std::int64_t>(finding.count()),
                       Blob{finding.SerializeAsString()}});
}

}  // namespace

std::int64_t FindingKey(const v1::Finding& finding) {
  return finding.severity() == v1::SEVERITY_STOP ? kStopKey : finding.number();
}

absl::StatusOr<Store> Store::ForWriting(const std::filesystem::path& directory) {
  GRADSYNC_ASSIGN_OR_RETURN(Database database, Database::Open(directory / kHistoryFile, true));
  GRADSYNC_ASSIGN_OR_RETURN(const bool has_tables, CheckFormat(database));
  // Use a rollback journal, which needs only file locks and so works on network file systems. A
  // write-ahead log (WAL) needs shared memory. Setting the mode also merges any existing WAL into
  // the file.
  for (const char* setting : {"PRAGMA synchronous = NORMAL", "PRAGMA journal_mode = DELETE",
                              "PRAGMA foreign_keys = ON"}) {
    GRADSYNC_RETURN_IF_ERROR(database.Run(setting));
  }
  if (!has_tables) {
    GRADSYNC_RETURN_IF_ERROR(database.Transact([&] { return CreateTables(database); }));
  }
  return Store(std::move(database));
}

absl::StatusOr<Store> Store::ForReading(const std::filesystem::path& directory) {
  GRADSYNC_ASSIGN_OR_RETURN(Database database, Database::Open(directory / kHistoryFile, false));
  GRADSYNC_ASSIGN_OR_RETURN(const bool has_tables, CheckFormat(database));
  if (!has_tables) return absl::NotFoundError("it is empty");
  return Store(std::move(database));
}

absl::Status Store::Write(std::span<const HistoryRecord> records, std::int64_t run) {
  return database_.Transact([&] {
    for (const HistoryRecord& record : records) GRADSYNC_RETURN_IF_ERROR(WriteOne(record, run));
    return absl::OkStatus();
  });
}

absl::Status Store::WriteOne(const HistoryRecord& record, std::int64_t run) {
  const v1::JobSummary& job = record.job;
  GRADSYNC_RETURN_IF_ERROR(database_.Run(
      R"(INSERT INTO jobs VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT (id)
         DO UPDATE SET live = ?4, last_seen_ms = ?6, summary = ?7)",
      {job.id(), job.name(), record.key_digest, job.live() ? 1 : 0, job.started_unix_ms(),
       job.last_seen_unix_ms(), Blob{job.SerializeAsString()}}));
  if (record.finding) {
    GRADSYNC_RETURN_IF_ERROR(WriteFinding(database_, job.id(), *record.finding));
    GRADSYNC_RETURN_IF_ERROR(database_.Run("DELETE FROM findings WHERE job = ?1 AND number <= ?2",
                                           {job.id(), job.findings() - kFindingsPerJob}));
  }
  if (!record.detail) return absl::OkStatus();
  // A finding that repeats is counted without a new record each time, so take the latest counts
  // from the detail.
  for (const v1::Finding& finding : record.detail->job().findings()) {
    GRADSYNC_RETURN_IF_ERROR(WriteFinding(database_, job.id(), finding));
  }
  GRADSYNC_RETURN_IF_ERROR(
      database_.Run("INSERT OR REPLACE INTO details VALUES (?1, ?2, ?3)",
                    {job.id(), run, Blob{record.detail->SerializeAsString()}}));
  return database_.Run(R"(DELETE FROM details WHERE job = ?1 AND run NOT IN
                          (SELECT run FROM details WHERE job = ?1 ORDER BY run DESC LIMIT ?2))",
                       {job.id(), kRunsPerJob});
}

absl::Status Store::Prune(const Retention& retention, std::int64_t unix_ms) {
  // A job that is marked live but has not been written for an hour lost its coordinator, so it is
  // counted among the ended jobs.
  return database_.Run(R"(DELETE FROM jobs WHERE last_seen_ms < ?1 OR id IN
                          (SELECT id FROM jobs WHERE NOT live OR last_seen_ms < ?2
                           ORDER BY last_seen_ms DESC LIMIT -1 OFFSET ?3))",
                       {unix_ms - (24 * kMillisecondsPerHour * retention.days),
                        unix_ms - kMillisecondsPerHour, std::int64_t{retention.jobs}});
}

absl::StatusOr<std::vector<v1::JobSummary>> Store::Jobs(const std::string& job,
                                                        std::uint32_t last) {
  return Select<v1::JobSummary>(
      database_,
      R"(SELECT summary FROM (SELECT summary, started_ms FROM jobs WHERE ?1 IN ('', id, name)
                              ORDER BY last_seen_ms DESC LIMIT ?2) ORDER BY started_ms)",
      {job, last == 0 ? -1 : std::int64_t{last}});
}

absl::StatusOr<std::vector<HistoryRecord>> Store::LiveJobs() {
  std::vector<HistoryRecord> records;
  GRADSYNC_RETURN_IF_ERROR(
      database_.Run("SELECT fingerprint, summary FROM jobs WHERE live ORDER BY last_seen_ms", {},
                    [&](const Database::Row& row) {
                      records.push_back({.key_digest = row.Bytes(0)});
                      return ParseStored(row.Bytes(1), records.back().job);
                    }));
  return records;
}

absl::StatusOr<std::vector<v1::Finding>> Store::Findings(const std::string& id) {
  return Select<v1::Finding>(database_,
                             "SELECT finding FROM findings WHERE job = ?1 ORDER BY number", {id});
}

absl::StatusOr<std::vector<v1::GetJobResponse>> Store::Details(const std::string& id,
                                                               std::int64_t except_run) {
  return Select<v1::GetJobResponse>(
      database_, "SELECT detail FROM details WHERE job = ?1 AND run != ?2 ORDER BY run",
      {id, except_run});
}

}  // namespace gradsync::server
