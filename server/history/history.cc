#include "server/history/history.h"

#include <spdlog/logger.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/bounded_wait.h"
#include "common/status_macros.h"
#include "common/text.h"
#include "server/core/base/clock_types.h"
#include "server/history/directory.h"

namespace gradsync::server {
namespace {

constexpr std::chrono::seconds kLongestWaitToOpen{3};
constexpr std::chrono::seconds kLongestWaitToClose{10};
constexpr std::chrono::seconds kRetryInterval{1};
constexpr std::chrono::minutes kIdleInterval{10};
constexpr std::int64_t kPruneIntervalMs = 10'000;
constexpr std::size_t kMaxUnwrittenUrgent = 10'000;
constexpr std::size_t kMaxUnwrittenSnapshots = 2'000;

std::int64_t NowInUnixMs() { return absl::ToUnixMillis(absl::Now()); }

}  // namespace

History::History(std::filesystem::path directory, const Retention& retention,
                 std::shared_ptr<spdlog::logger> log)
    : directory_(std::move(directory)),
      retention_(retention),
      log_(std::move(log)),
      run_(NowInUnixMs()) {}

History::Pointer History::Open(std::filesystem::path directory, const Retention& retention,
                               std::shared_ptr<spdlog::logger> log) {
  Pointer history(new History(std::move(directory), retention, std::move(log)));
  History& self = *history;
  self.writer_ = RunDetached([&self] {
    self.OpenFirstTime();
    self.WriteLoop();
  });
  const Time deadline = std::chrono::steady_clock::now() + kLongestWaitToOpen;
  const MutexLock lock(self.mutex_);
  while (!self.has_tried_to_open_ && self.changed_.WaitUntil(self.mutex_, deadline)) continue;
  if (!self.has_tried_to_open_) {
    self.NoteOutcome(absl::UnavailableError("its file system does not answer"));
  }
  return history;
}

void History::Closer::operator()(History* history) const {
  bool is_hung = false;
  {
    const MutexLock lock(history->mutex_);
    history->closing_ = true;
    is_hung = !history->has_tried_to_open_;
  }
  history->changed_.NotifyAll();
  if (!is_hung && IsReadyWithin(history->writer_, kLongestWaitToClose)) delete history;
}

void History::OpenFirstTime() {
  absl::Status status = Write({});
  std::vector<HistoryRecord> interrupted;
  if (status.ok() && store_) {
    absl::StatusOr<std::vector<HistoryRecord>> live = store_->LiveJobs();
    status = live.status();
    if (live.ok()) interrupted = *std::move(live);
  }
  if (absl::IsDataLoss(status)) status = ReplaceDamagedFile(status);
  const MutexLock lock(mutex_);
  interrupted_ = std::move(interrupted);
  has_tried_to_open_ = true;
  NoteOutcome(status);
  changed_.NotifyAll();
}

std::vector<HistoryRecord> History::interrupted() const {
  const MutexLock lock(mutex_);
  return interrupted_;
}

void History::Enqueue(HistoryRecord record) {
  const auto waiting = std::ranges::find(snapshots_, record.job.id(),
                                         [](const HistoryRecord& other) { return other.job.id(); });
  // Urgent records are written before queued snapshots. Update the job summary in the queued
  // snapshot, or it would later overwrite this newer one.
  if (waiting != snapshots_.end()) waiting->job = record.job;
  if (record.detail) {
    if (waiting != snapshots_.end()) snapshots_.erase(waiting);
    snapshots_.push_back(std::move(record));
    if (snapshots_.size() > kMaxUnwrittenSnapshots) snapshots_.pop_front();
    return;
  }
  urgent_.push_back(std::move(record));
  ++urgent_queued_;
  if (urgent_.size() > kMaxUnwrittenUrgent) urgent_.pop_front();
}

std::function<void()> History::Append(std::vector<HistoryRecord> records) {
  const bool has_finding = std::ranges::any_of(
      records, [](const HistoryRecord& record) { return record.finding.has_value(); });
  const MutexLock lock(mutex_);
  for (HistoryRecord& record : records) Enqueue(std::move(record));
  changed_.NotifyAll();
  if (!has_finding || lagging_) return nullptr;
  return [this, wanted = urgent_queued_] { AwaitWritten(wanted); };
}

void History::AwaitWritten(std::uint64_t wanted) {
  const MutexLock lock(mutex_);
  const auto is_settled = [&] {
    mutex_.AssumeHeld();
    return urgent_written_ >= wanted || !failure_.empty();
  };
  const Time deadline = std::chrono::steady_clock::now() + kLongestWaitForDisk;
  while (!is_settled() && changed_.WaitUntil(mutex_, deadline)) continue;
  lagging_ = !is_settled();
}

void History::WriteLoop() {
  while (true) {
    Batch batch = TakeBatch();
    absl::Status status = batch.damage.ok() ? Write(batch.records) : batch.damage;
    if (absl::IsDataLoss(status)) {
      status = ReplaceDamagedFile(status);
      if (status.ok()) status = Write(batch.records);
    }
    if (!FinishBatch(std::move(batch), status)) return;
  }
}

bool History::HasWork() const { return !urgent_.empty() || !snapshots_.empty() || !damage_.ok(); }

History::Batch History::TakeBatch() {
  const MutexLock lock(mutex_);
  // After a failure, new records do not bring the next attempt forward.
  const bool is_retry = !failure_.empty();
  const Time deadline =
      std::chrono::steady_clock::now() + (is_retry ? kRetryInterval : kIdleInterval);
  while (!closing_ && (is_retry || !HasWork()) && changed_.WaitUntil(mutex_, deadline)) continue;

  Batch batch{.is_urgent = !urgent_.empty(),
              .urgent_queued = urgent_queued_,
              .damage = std::exchange(damage_, absl::OkStatus())};
  std::deque<HistoryRecord>& queue = batch.is_urgent ? urgent_ : snapshots_;
  const auto end = batch.is_urgent || queue.empty() ? queue.end() : queue.begin() + 1;
  batch.records.assign(std::make_move_iterator(queue.begin()), std::make_move_iterator(end));
  queue.erase(queue.begin(), end);
  return batch;
}

bool History::FinishBatch(Batch batch, const absl::Status& outcome) {
  const MutexLock lock(mutex_);
  if (outcome.ok()) {
    urgent_written_ = batch.urgent_queued;
    lagging_ &= !urgent_.empty();
  } else if (batch.is_urgent) {
    urgent_.insert(urgent_.begin(), batch.records.begin(), batch.records.end());
    while (urgent_.size() > kMaxUnwrittenUrgent) urgent_.pop_front();
  } else if (!batch.records.empty()) {
    // Drop the snapshot if another record of its job has been queued meanwhile, as that is newer.
    HistoryRecord& snapshot = batch.records.front();
    const auto same_job = [&](const HistoryRecord& other) {
      return other.job.id() == snapshot.job.id();
    };
    if (std::ranges::none_of(snapshots_, same_job) && std::ranges::none_of(urgent_, same_job)) {
      snapshots_.push_back(std::move(snapshot));
    }
  }
  NoteOutcome(outcome);
  changed_.NotifyAll();
  return !closing_ || (outcome.ok() && (!urgent_.empty() || !snapshots_.empty()));
}

absl::Status History::OpenStore() {
  if (store_) return absl::OkStatus();
  directory_lock_ = {};
  GRADSYNC_ASSIGN_OR_RETURN(directory_lock_, LockDirectory(directory_));
  GRADSYNC_ASSIGN_OR_RETURN(store_, Store::ForWriting(directory_));
  const MutexLock lock(mutex_);
  readable_ = true;
  return absl::OkStatus();
}

absl::Status History::Write(const std::vector<HistoryRecord>& records) {
  GRADSYNC_RETURN_IF_ERROR(OpenStore());
  if (!store_) return absl::InternalError("the file is not open");
  if (const std::int64_t now = NowInUnixMs(); now >= next_prune_unix_ms_) {
    next_prune_unix_ms_ = now + kPruneIntervalMs;
    GRADSYNC_RETURN_IF_ERROR(store_->Prune(retention_, now));
  }
  return records.empty() ? absl::OkStatus() : store_->Write(records, run_);
}

absl::Status History::ReplaceDamagedFile(const absl::Status& damage) {
  {
    const MutexLock lock(mutex_);
    readable_ = false;
  }
  store_.reset();
  GRADSYNC_ASSIGN_OR_RETURN(const std::filesystem::path kept, RenameDamagedFile(directory_));
  const std::string note =
      absl::StrCat("the history was damaged (", damage.message(),
                   "), so it began afresh; the old file is now ", Printable(kept.string()));
  log_->warn("{}", note);
  {
    const MutexLock lock(mutex_);
    replacement_note_ = note;
    damage_ = absl::OkStatus();
  }
  return OpenStore();
}

void History::NoteOutcome(const absl::Status& outcome) {
  const std::string directory = Printable(directory_.string());
  const std::string failure = outcome.ok() ? ""
                                           : absl::StrCat("history is not being kept in ",
                                                          directory, ": ", outcome.message());
  if (std::exchange(failure_, failure) == failure) return;
  if (failure.empty()) {
    log_->info("history is being kept in {} again", directory);
  } else {
    log_->error("{}", failure);
  }
}

void History::Read(const std::function<absl::Status(Store&)>& read) {
  std::string note_before;
  {
    const MutexLock lock(mutex_);
    if (!readable_) return;
    note_before = replacement_note_;
  }
  absl::StatusOr<Store> store = Store::ForReading(directory_);
  const absl::Status status = store.ok() ? read(*store) : store.status();
  const MutexLock lock(mutex_);
  // If the file has been replaced meanwhile, the damage was in the old file.
  if (!absl::IsDataLoss(status) || !readable_ || note_before != replacement_note_) return;
  damage_ = status;
  changed_.NotifyAll();
}

bool History::healthy() const {
  const MutexLock lock(mutex_);
  return failure_.empty() && !lagging_ && damage_.ok();
}

std::string History::problem() const {
  const MutexLock lock(mutex_);
  if (!failure_.empty()) return failure_;
  if (!damage_.ok()) return absl::StrCat("the history is damaged: ", damage_.message());
  return lagging_ ? "the history's disk is slow, so the latest findings may be lost"
                  : replacement_note_;
}

}  // namespace gradsync::server
