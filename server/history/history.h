// A coordinator's history, written on a thread of its own so that no disk can stop a job.
#ifndef GRADSYNC_SERVER_HISTORY_HISTORY_H_
#define GRADSYNC_SERVER_HISTORY_HISTORY_H_

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "server/core/base/effects.h"
#include "server/history/store.h"
#include "server/os/descriptor.h"

namespace gradsync::server {

// After a failure it holds what it could not write, within bounds, and tries again every second.
// Thread-safe.
class History {
 public:
  using Log = std::function<void(const std::string& entry)>;

  // Lets the writing thread make one more attempt at what is unwritten, and then deletes the
  // history. If the disk does not answer, the history is left to that thread and never deleted.
  struct Closer {
    void operator()(History* history) const;
  };
  using Pointer = std::unique_ptr<History, Closer>;

  // Waits a few seconds at most for the first attempt to open `directory`. `log` is told when a
  // problem begins and ends.
  static Pointer Open(std::filesystem::path directory, const Retention& retention, Log log);

  // The jobs that were live when the last coordinator ended. Empty until the file has been read.
  std::vector<Record> interrupted() const;

  // If there is a finding among them, this waits until it would survive SIGKILL. It gives up after
  // a second, and does not wait again until the disk has caught up.
  void Keep(std::vector<Record> records);

  // Calls `read` on a connection of its own, unless there is no file to read.
  void Read(const std::function<absl::Status(Store&)>& read);

  std::int64_t run() const { return run_; }
  bool healthy() const;
  // What is wrong now, or else that a damaged file was set aside. Empty if neither.
  std::string problem() const;

 private:
  History(std::filesystem::path directory, const Retention& retention, Log log);

  void WriteLoop();
  // These use the disk, and are for the writing thread.
  void OpenFirstTime();
  absl::Status OpenStore();
  absl::Status Write(const std::vector<Record>& batch);
  absl::Status StartAfresh(const absl::Status& damage);
  // These need `mutex_`.
  void Enqueue(Record record);
  void NoteOutcome(const absl::Status& outcome);

  const std::filesystem::path directory_;
  const Retention retention_;
  const Log log_;
  const std::int64_t run_;

  Descriptor claim_;  // These three belong to the writing thread.
  std::optional<Store> store_;
  std::int64_t next_prune_unix_ms_ = 0;

  mutable std::mutex mutex_;  // Guards all below.
  std::condition_variable changed_;
  std::vector<Record> interrupted_;
  bool has_tried_to_open_ = false;
  std::deque<Record> news_;     // Small and urgent.
  std::deque<Record> details_;  // At most one for each job.
  std::uint64_t news_given_ = 0;
  std::uint64_t news_written_ = 0;
  bool lagging_ = false;
  bool readable_ = false;
  bool closing_ = false;
  absl::Status damage_;  // That a reader has met.
  std::string failure_;
  std::string set_aside_;

  std::future<void> writer_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_HISTORY_HISTORY_H_
