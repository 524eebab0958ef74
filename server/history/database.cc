#include "server/history/database.h"

#include <sqlite3.h>

#include <system_error>

#include "absl/strings/str_cat.h"
#include "common/status_macros.h"

namespace gradsync::server {
namespace {

// How long a connection waits for a lock. Readers and the writer exclude each other during a
// commit.
constexpr int kBusyMilliseconds = 3000;

int Bind(sqlite3_stmt* statement, int index, const Database::Value& value) {
  if (const auto* integer = std::get_if<std::int64_t>(&value)) {
    return sqlite3_bind_int64(statement, index, *integer);
  }
  if (const auto* text = std::get_if<std::string>(&value)) {
    return sqlite3_bind_text64(statement, index, text->data(), text->size(), nullptr, SQLITE_UTF8);
  }
  const std::string& bytes = std::get<Database::Blob>(value).bytes;
  return sqlite3_bind_blob64(statement, index, bytes.data(), bytes.size(), nullptr);
}

}  // namespace

std::int64_t Database::Row::Integer(int column) const {
  return sqlite3_column_int64(statement_, column);
}

std::string Database::Row::Bytes(int column) const {
  const auto* bytes = static_cast<const char*>(sqlite3_column_blob(statement_, column));
  return bytes == nullptr ? "" : std::string(bytes, sqlite3_column_bytes(statement_, column));
}

void Database::Closer::operator()(sqlite3* connection) const { sqlite3_close_v2(connection); }

absl::StatusOr<Database> Database::Open(const std::filesystem::path& path, bool create) {
  sqlite3* connection = nullptr;
  // Even a reader needs write access, to roll back the journal of a daemon that was killed during a
  // commit. If the file is write-protected, SQLite falls back on opening it read-only.
  const int flags = SQLITE_OPEN_READWRITE | (create ? SQLITE_OPEN_CREATE : 0);
  const int code = sqlite3_open_v2(path.c_str(), &connection, flags, nullptr);
  Database database;
  database.connection_.reset(connection);
  if (code != SQLITE_OK) return database.Failure(code);
  sqlite3_busy_timeout(connection, kBusyMilliseconds);
  return database;
}

absl::Status Database::Failure(int code) const {
  std::string message = sqlite3_errmsg(connection_.get());
  if (code == SQLITE_CORRUPT || code == SQLITE_NOTADB) return absl::DataLossError(message);
  const int cause = sqlite3_system_errno(connection_.get());
  if ((code == SQLITE_IOERR || code == SQLITE_CANTOPEN) && cause != 0) {
    absl::StrAppend(&message, " (", std::generic_category().message(cause), ")");
  }
  return absl::UnavailableError(message);
}

absl::Status Database::Run(const char* sql, std::initializer_list<Value> values,
                           const Reader& read) {
  sqlite3_stmt* statement = nullptr;
  int code = sqlite3_prepare_v2(connection_.get(), sql, -1, &statement, nullptr);
  const std::unique_ptr<sqlite3_stmt, decltype(&sqlite3_finalize)> owner(statement,
                                                                         sqlite3_finalize);
  int index = 0;
  for (const Value& value : values) {
    if (code == SQLITE_OK) code = Bind(statement, ++index, value);
  }
  if (code != SQLITE_OK) return Failure(code);
  while ((code = sqlite3_step(statement)) == SQLITE_ROW) {
    if (read) GRADSYNC_RETURN_IF_ERROR(read(Row(statement)));
  }
  return code == SQLITE_DONE ? absl::OkStatus() : Failure(code);
}

absl::StatusOr<std::int64_t> Database::Integer(const char* sql) {
  std::int64_t value = 0;
  GRADSYNC_RETURN_IF_ERROR(Run(sql, {}, [&](const Row& row) {
    value = row.Integer(0);
    return absl::OkStatus();
  }));
  return value;
}

absl::Status Database::Transact(const std::function<absl::Status()>& work) {
  GRADSYNC_RETURN_IF_ERROR(Run("BEGIN IMMEDIATE"));
  absl::Status status = work();
  if (status.ok()) status = Run("COMMIT");
  if (!status.ok()) Run("ROLLBACK").IgnoreError();  // SQLite may have rolled back already.
  return status;
}

}  // namespace gradsync::server
