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
  std::unique_lock lock(self.mutex_);
  if (!self.changed_.wait_for(lock, kLongestWaitToOpen, [&] { return self.has_tried_to_open_; })) {
    self.NoteOutcome(absl::UnavailableError("its file system does not answer"));
  }
  return history;
}

void History::Closer::operator()(History* history) const {
  std::unique_lock lock(history->mutex_);
  history->closing_ = true;
  const bool is_hung = !history->has_tried_to_open_;
  lock.unlock();
  history->changed_.notify_all();
  if (!is_hung && IsReadyWithin(history->writer_, kLongestWaitToClose)) delete history;
}

void History::OpenFirstTime() {
  absl::Status status = Write({});
  std::vector<Record> interrupted;
  if (status.ok() && store_) {
    absl::StatusOr<std::vector<Record>> live = store_->LiveJobs();
    status = live.status();
    if (live.ok()) interrupted = *std::move(live);
  }
  if (absl::IsDataLoss(status)) status = ReplaceDamagedFile(status);
  const std::scoped_lock lock(mutex_);
  interrupted_ = std::move(interrupted);
  has_tried_to_open_ = true;
  NoteOutcome(status);
  changed_.notify_all();
}

std::vector<Record> History::interrupted() const {
  const std::scoped_lock lock(mutex_);
  return interrupted_;
}

void History::Enqueue(Record record) {
  const auto waiting = std::ranges::find(snapshots_, record.job.id(),
                                         [](const Record& other) { return other.job.id(); });
  // News overtakes details, and must not be undone by them.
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

void History::Append(std::vector<Record> records) {
  const bool has_finding =
      std::ranges::any_of(records, [](const Record& record) { return record.finding.has_value(); });
  std::unique_lock lock(mutex_);
  for (Record& record : records) Enqueue(std::move(record));
  changed_.notify_all();
  if (!has_finding || lagging_) return;
  const std::uint64_t wanted = urgent_queued_;
  lagging_ = !changed_.wait_for(lock, kLongestWaitForDisk,
                                [&] { return urgent_written_ >= wanted || !failure_.empty(); });
}

void History::WriteLoop() {
  std::unique_lock lock(mutex_);
  while (true) {
    if (failure_.empty()) {
      changed_.wait_for(lock, kIdleInterval, [&] {
        return closing_ || !urgent_.empty() || !snapshots_.empty() || !damage_.ok();
      });
    } else {
      changed_.wait_for(lock, kRetryInterval, [&] { return closing_; });
    }
    const bool is_urgent = !urgent_.empty();
    std::deque<Record>& queue = is_urgent ? urgent_ : snapshots_;
    const auto end = is_urgent || queue.empty() ? queue.end() : queue.begin() + 1;
    std::vector<Record> batch(std::make_move_iterator(queue.begin()), std::make_move_iterator(end));
    queue.erase(queue.begin(), end);
    const std::uint64_t given = urgent_queued_;
    absl::Status status = std::exchange(damage_, absl::OkStatus());

    lock.unlock();
    if (status.ok()) status = Write(batch);
    if (absl::IsDataLoss(status)) {
      status = ReplaceDamagedFile(status);
      if (status.ok()) status = Write(batch);
    }
    lock.lock();

    if (status.ok()) {
      urgent_written_ = given;
      lagging_ &= !urgent_.empty();
    } else if (is_urgent) {
      urgent_.insert(urgent_.begin(), batch.begin(), batch.end());
      while (urgent_.size() > kMaxUnwrittenUrgent) urgent_.pop_front();
    } else if (!batch.empty()) {
      // Whatever has come for the same job since is newer.
      const auto same = [&](const Record& other) { return other.job.id() == batch[0].job.id(); };
      if (std::ranges::none_of(snapshots_, same) && std::ranges::none_of(urgent_, same)) {
        snapshots_.push_back(std::move(batch[0]));
      }
    }
    NoteOutcome(status);
    changed_.notify_all();
    if (closing_ && (!status.ok() || (urgent_.empty() && snapshots_.empty()))) return;
  }
}

absl::Status History::OpenStore() {
  if (store_) return absl::OkStatus();
  directory_lock_ = {};
  GRADSYNC_ASSIGN_OR_RETURN(directory_lock_, LockDirectory(directory_));
  GRADSYNC_ASSIGN_OR_RETURN(store_, Store::ForWriting(directory_));
  const std::scoped_lock lock(mutex_);
  readable_ = true;
  return absl::OkStatus();
}

absl::Status History::Write(const std::vector<Record>& batch) {
  GRADSYNC_RETURN_IF_ERROR(OpenStore());
  if (!store_) return absl::InternalError("the file is not open");
  if (const std::int64_t now = NowInUnixMs(); now >= next_prune_unix_ms_) {
    next_prune_unix_ms_ = now + kPruneIntervalMs;
    GRADSYNC_RETURN_IF_ERROR(store_->Prune(retention_, now));
  }
  return batch.empty() ? absl::OkStatus() : store_->Write(batch, run_);
}

absl::Status History::ReplaceDamagedFile(const absl::Status& damage) {
  {
    const std::scoped_lock lock(mutex_);
    readable_ = false;
  }
  store_.reset();
  GRADSYNC_ASSIGN_OR_RETURN(const std::filesystem::path kept, RenameDamagedFile(directory_));
  const std::string note =
      absl::StrCat("the history was damaged (", damage.message(),
                   "), so it began afresh; the old file is now ", Printable(kept.string()));
  log_->warn("{}", note);
  {
    const std::scoped_lock lock(mutex_);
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
  std::unique_lock lock(mutex_);
  if (!readable_) return;
  const std::string file_read = replacement_note_;
  lock.unlock();
  absl::StatusOr<Store> store = Store::ForReading(directory_);
  const absl::Status status = store.ok() ? read(*store) : store.status();
  lock.lock();
  if (!absl::IsDataLoss(status) || !readable_ || file_read != replacement_note_) return;
  damage_ = status;
  changed_.notify_all();
}

bool History::healthy() const {
  const std::scoped_lock lock(mutex_);
  return failure_.empty() && !lagging_ && damage_.ok();
}

std::string History::problem() const {
  const std::scoped_lock lock(mutex_);
  if (!failure_.empty()) return failure_;
  if (!damage_.ok()) return absl::StrCat("the history is damaged: ", damage_.message());
  return lagging_ ? "the history's disk is slow, so the latest findings may be lost"
                  : replacement_note_;
}

}  // namespace gradsync::server
