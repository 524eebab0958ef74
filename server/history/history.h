// A coordinator's history, written on a thread of its own so that no disk can stop a job.
#ifndef GRADSYNC_SERVER_HISTORY_HISTORY_H_
#define GRADSYNC_SERVER_HISTORY_HISTORY_H_

#include <spdlog/fwd.h>

#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/mutex.h"
#include "server/core/effects.h"
#include "server/history/store.h"
#include "server/os/descriptor.h"

namespace gradsync::server {

// After a failure it holds what it could not write, within bounds, and tries again every second.
// Thread-safe.
class History {
 public:
  // Lets the writing thread make one more attempt at what is unwritten, and then deletes the
  // history. If the disk does not answer, the history is left to that thread and never deleted.
  struct Closer {
    void operator()(History* history) const;
  };
  using Pointer = std::unique_ptr<History, Closer>;

  // Waits a few seconds at most for the first attempt to open `directory`. `log` is told when a
  // problem begins and ends.
  static Pointer Open(std::filesystem::path directory, const Retention& retention,
                      std::shared_ptr<spdlog::logger> log);

  // The jobs that were live when the last coordinator ended. Empty until the file has been read.
  std::vector<Record> interrupted() const;

  // If there is a finding among them, this waits until it would survive SIGKILL. It gives up after
  // a second, and does not wait again until the disk has caught up.
  void Append(std::vector<Record> records);

  // Calls `read` on a connection of its own, unless there is no file to read.
  void Read(const std::function<absl::Status(Store&)>& read);

  std::int64_t run() const { return run_; }
  bool healthy() const;
  // What is wrong now, or else that a damaged file was set aside. Empty if neither.
  std::string problem() const;

 private:
  // The records that the writer thread writes in one transaction.
  struct Batch {
    std::vector<Record> records;  // All the urgent ones, or else one snapshot, or none.
    bool is_urgent = false;
    std::uint64_t urgent_queued = 0;  // `urgent_queued_` when the batch was taken.
    absl::Status damage;              // From `damage_`. If not OK, the file must be replaced first.
  };

  History(std::filesystem::path directory, const Retention& retention,
          std::shared_ptr<spdlog::logger> log);

  // These run on the writer thread, and use the disk without holding `mutex_`.
  void OpenFirstTime();
  void WriteLoop();
  absl::Status OpenStore();
  absl::Status Write(const std::vector<Record>& records);
  absl::Status ReplaceDamagedFile(const absl::Status& damage);

  // Waits until there is something to write, or it is time to retry or to prune.
  Batch TakeBatch();
  // Records how the write of `batch` went, and queues the batch again if the write failed. Returns
  // whether the writer thread should go on.
  bool FinishBatch(Batch batch, const absl::Status& outcome);

  void Enqueue(Record record) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Sets `failure_` from `outcome`, and logs it if it has changed.
  void NoteOutcome(const absl::Status& outcome) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool HasWork() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::filesystem::path directory_;
  const Retention retention_;
  const std::shared_ptr<spdlog::logger> log_;
  const std::int64_t run_;

  // Only the writer thread uses these three.
  Descriptor directory_lock_;
  std::optional<Store> store_;
  std::int64_t next_prune_unix_ms_ = 0;

  mutable Mutex mutex_;
  ConditionVariable changed_;
  std::vector<Record> interrupted_ ABSL_GUARDED_BY(mutex_);
  bool has_tried_to_open_ ABSL_GUARDED_BY(mutex_) = false;
  // Records without a detail, such as findings. They are small, and are written first.
  std::deque<Record> urgent_ ABSL_GUARDED_BY(mutex_);
  // Records with a detail, which are large. Only the latest of each job is kept.
  std::deque<Record> snapshots_ ABSL_GUARDED_BY(mutex_);
  // Running totals, by which Append() tells when its records have been written.
  std::uint64_t urgent_queued_ ABSL_GUARDED_BY(mutex_) = 0;
  std::uint64_t urgent_written_ ABSL_GUARDED_BY(mutex_) = 0;
  // Append() gave up waiting for the disk, and the writer has not caught up since.
  bool lagging_ ABSL_GUARDED_BY(mutex_) = false;
  // The file has been opened, and is not being replaced.
  bool readable_ ABSL_GUARDED_BY(mutex_) = false;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  // Damage that Read() found, for the writer thread to deal with.
  absl::Status damage_ ABSL_GUARDED_BY(mutex_);
  // Why the last attempt to open or write the file failed. Empty if it succeeded.
  std::string failure_ ABSL_GUARDED_BY(mutex_);
  // Says where the last damaged file went. Empty if no file has been replaced.
  std::string replacement_note_ ABSL_GUARDED_BY(mutex_);

  std::future<void> writer_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_HISTORY_HISTORY_H_
