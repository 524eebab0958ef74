// Writes a coordinator's history on a thread of its own, so that a slow or broken disk cannot stop
// a job.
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

#include "common/descriptor.h"
#include "common/mutex.h"
#include "server/core/base/effects.h"
#include "server/history/store.h"

namespace gradsync::server {

// Queues records for a writer thread. If a write fails, the records stay queued, up to a limit, and
// the thread tries again every second. A damaged file is renamed and a new one started.
// Thread-safe.
class History {
 public:
  // Lets the writer thread make one more attempt at the queued records, and then deletes the
  // History. If the disk does not answer, the History is leaked, because the blocked thread still
  // uses it.
  struct Closer {
    void operator()(History* history) const;
  };
  using Pointer = std::unique_ptr<History, Closer>;

  // Starts the writer thread, and waits a few seconds at most for its first attempt to open
  // `directory`. Never returns null: failures show in problem(), and `log` is told when each begins
  // and ends.
  static Pointer Open(std::filesystem::path directory, const Retention& retention,
                      std::shared_ptr<spdlog::logger> log);

  // The jobs that were live when the previous coordinator on this directory ended. Empty until the
  // file has been read.
  std::vector<HistoryRecord> interrupted() const;

  // Queues `records`. If one of them has a finding, returns a function that waits until that is on
  // disk, so that a finding which a user has seen survives SIGKILL. The wait ends after a second or
  // when a write fails. After a wait has timed out, none waits until the writer has caught up.
  std::function<void()> Append(std::vector<HistoryRecord> records);

  // Calls `read` on the caller's thread, with a database connection of its own. Does nothing if the
  // file is not open. If `read` returns DATA_LOSS, the file gets replaced; other errors are
  // ignored.
  void Read(const std::function<absl::Status(Store&)>& read);

  // Identifies this start of the coordinator, for Store::Write() and Store::Details().
  std::int64_t run() const { return run_; }
  // False while writes fail or lag, or while a damaged file awaits its replacement.
  bool healthy() const;
  // A sentence for operators on why the history is not healthy, or else on a damaged file that was
  // replaced earlier. Empty if there is nothing to report.
  std::string problem() const;

 private:
  // The records that the writer thread writes in one transaction.
  struct Batch {
    std::vector<HistoryRecord> records;  // All the urgent ones, or else one snapshot, or none.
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
  absl::Status Write(const std::vector<HistoryRecord>& records);
  absl::Status ReplaceDamagedFile(const absl::Status& damage);

  // Waits until this many urgent records have been written; see Append().
  void AwaitWritten(std::uint64_t wanted);

  // Waits until there is something to write, or it is time to retry or to prune.
  Batch TakeBatch();
  // Records how the write of `batch` went, and queues the batch again if the write failed. Returns
  // whether the writer thread should go on.
  bool FinishBatch(Batch batch, const absl::Status& outcome);

  void Enqueue(HistoryRecord record) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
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
  std::vector<HistoryRecord> interrupted_ ABSL_GUARDED_BY(mutex_);
  bool has_tried_to_open_ ABSL_GUARDED_BY(mutex_) = false;
  // Records without a detail, such as findings. They are small, and are written first.
  std::deque<HistoryRecord> urgent_ ABSL_GUARDED_BY(mutex_);
  // Records with a detail, which are large. Only the latest of each job is kept.
  std::deque<HistoryRecord> snapshots_ ABSL_GUARDED_BY(mutex_);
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
