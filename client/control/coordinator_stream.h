// The connection of a rank or a launcher to the coordinator: the client's side of worker.proto.
#ifndef GRADSYNC_CLIENT_CONTROL_COORDINATOR_STREAM_H_
#define GRADSYNC_CLIENT_CONTROL_COORDINATOR_STREAM_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/control/backlog.h"
#include "client/control/channel.h"
#include "common/mutex.h"
#include "gradsync/worker.h"

namespace gradsync::internal {

// The period at which the owner of a CoordinatorStream calls Tick(). Times are counted in ticks
// instead of read from a clock, so that a job that was suspended does not take the pause for a
// fault.
inline constexpr std::chrono::milliseconds kTick{100};

// Sends messages in batches, and opens a new stream whenever one is lost, for as long as it lives.
// Queuing a message never blocks. Thread-safe.
class CoordinatorStream {
 public:
  // Its methods are called on one of the stream's threads, with no lock of the stream's held.
  class Owner {
   public:
    virtual ~Owner() = default;
    virtual void OnResponse(const v1::AttachResponse& response) = 0;
    // The coordinator says that this process must not go on, as when it has been superseded.
    virtual void OnDismissed(const absl::Status& reason) = 0;
    // Calls `use` with the rank's state, and lets nothing about its groups be queued meanwhile.
    virtual void WithResume(absl::FunctionRef<void(v1::Resume)> use) = 0;
  };

  // `options` and `owner` must outlive the stream.
  CoordinatorStream(const WorkerOptions& options, Dialler dial, Owner& owner);
  ~CoordinatorStream() { Join(); }

  // Connects, and waits up to `options.connect_timeout` for the coordinator to accept `hello`. A
  // refusal is an error. A coordinator that cannot be reached is one only if it `is_required`.
  absl::Status Open(v1::AttachRequest hello, bool is_required);

  // Queues a message. It waits for a batch, unless it `is_urgent`.
  void Send(v1::AttachRequest message, bool is_urgent);
  // Like Send(), for a point-to-point transfer. Returns the transfer with its `count` filled in.
  v1::PeerTransfer SendTransfer(v1::PeerTransfer transfer);
  void Mark(std::uint32_t handle, std::uint64_t decided);
  // Has all that is queued sent at once.
  void Hasten();
  // Also waits, for 50 ms at most, until that has been written. It then reaches the coordinator
  // even if this process aborts. Does not wait again while an earlier write is still blocked.
  void Flush();

  // Counts the coordinator's silence. The first time that it has been away for a few seconds,
  // returns a clause that says why, such as "it does not answer".
  std::optional<std::string> Tick();
  // Whether the coordinator has been silent or unreachable for so long that waiting for it is
  // pointless.
  [[nodiscard]] bool is_away() const;

  // Sends `goodbye`, and waits for the coordinator to end the stream, unless that is away. Then
  // ends the stream for good.
  void Close(v1::AttachRequest goodbye, std::chrono::milliseconds limit);
  // Ends the stream, and joins the threads.
  void Join();

 private:
  void ReadLoop();
  void WriteLoop();
  // Notes that a stream has ended with the status `end`. Returns how long to wait before dialling.
  std::chrono::milliseconds OnEnd(const absl::Status& end);
  // Dials until there is a new stream, which it returns, or until the end, when it returns null.
  std::shared_ptr<Channel> Redial(std::chrono::milliseconds pause);
  // Wakes the writer if need be, after a change to the backlog.
  void AfterQueuing(bool had_unsent, bool is_urgent) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  [[nodiscard]] bool IsAway() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void End() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const WorkerOptions& options_;
  const Dialler dial_;
  Owner& owner_;

  mutable Mutex mutex_;
  ConditionVariable queued_;   // Wakes the writer.
  ConditionVariable changed_;  // Signals a welcome, a finished write, a tick or the end.
  v1::AttachRequest hello_ ABSL_GUARDED_BY(mutex_);
  Backlog backlog_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Channel> channel_ ABSL_GUARDED_BY(mutex_);  // Null between streams.
  bool is_urgent_ ABSL_GUARDED_BY(mutex_) = false;
  // How often the writer has taken messages from the backlog, and how often it has written them.
  std::uint64_t writes_begun_ ABSL_GUARDED_BY(mutex_) = 0;
  std::uint64_t writes_ended_ ABSL_GUARDED_BY(mutex_) = 0;
  std::uint64_t overdue_write_ ABSL_GUARDED_BY(mutex_) = 0;  // The last that Flush() gave up on.
  // The ticks since the last message from the coordinator: on any stream, and on the current one.
  std::int64_t silent_ticks_ ABSL_GUARDED_BY(mutex_) = 0;
  std::int64_t silent_ticks_on_channel_ ABSL_GUARDED_BY(mutex_) = 0;
  // The ticks since a stream was lost. Absent once a later one has been welcomed.
  std::optional<std::int64_t> lost_ticks_ ABSL_GUARDED_BY(mutex_);
  std::string loss_reason_ ABSL_GUARDED_BY(mutex_);
  bool has_told_of_loss_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_opening_ ABSL_GUARDED_BY(mutex_) = true;  // Open() is waiting for a welcome.
  absl::Status refusal_ ABSL_GUARDED_BY(mutex_);    // What ended that wait instead.
  bool is_closing_ ABSL_GUARDED_BY(mutex_) = false;
  bool has_ended_ ABSL_GUARDED_BY(mutex_) = false;  // There will be no further stream.

  std::thread reader_;
  std::thread writer_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_CONTROL_COORDINATOR_STREAM_H_
