// An SQLite connection that returns statuses. DATA_LOSS means that the file is damaged.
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

class Database {
 public:
  struct Blob {
    std::string bytes;
  };
  using Value = std::variant<std::int64_t, std::string, Blob>;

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

  // One statement, with `values` for ?1, ?2 and so on. Nothing from users belongs in `sql`.
  absl::Status Run(const char* sql, std::initializer_list<Value> values = {},
                   const Reader& read = {});
  absl::StatusOr<std::int64_t> Integer(const char* sql);
  // All of `work` is written, or none.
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
