// A thin wrapper around an SQLite connection, which reports errors as statuses.
#ifndef GRADSYNC_SERVER_HISTORY_DATABASE_H_
#define GRADSYNC_SERVER_HISTORY_DATABASE_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string>
#include <variant>

#include "absl/status/statusor.h"

struct sqlite3;
struct sqlite3_stmt;

namespace gradsync::server {

// Not thread-safe. Calls fail with DATA_LOSS if the file is damaged, and with UNAVAILABLE for any
// other error of SQLite's, such as a full disk.
class Database {
 public:
  struct Blob {
    std::string bytes;
  };
  using Value = std::variant<std::int64_t, std::string, Blob>;

  // One row of a query's result. It is valid only during the call of a `Reader`.
  class Row {
   public:
    explicit Row(sqlite3_stmt* statement) : statement_(statement) {}
    std::int64_t Integer(int column) const;
    std::string Bytes(int column) const;

   private:
    sqlite3_stmt* statement_;
  };
  using Reader = std::function<absl::Status(const Row&)>;

  static absl::StatusOr<Database> Open(const std::filesystem::path& path, bool create);

  // Runs one statement, with `values` bound to ?1, ?2 and so on, and calls `read` for each row of
  // the result. Text from users must go in `values`, never in `sql`.
  absl::Status Run(const char* sql, std::initializer_list<Value> values = {},
                   const Reader& read = {});
  // Runs a query whose result is one integer.
  absl::StatusOr<std::int64_t> Integer(const char* sql);
  // Runs `work` in a transaction, which is rolled back if `work` or the commit fails.
  absl::Status Transact(const std::function<absl::Status()>& work);

 private:
  struct Closer {
    void operator()(sqlite3* connection) const;
  };

  absl::Status Failure(int code) const;

  std::unique_ptr<sqlite3, Closer> connection_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_HISTORY_DATABASE_H_
