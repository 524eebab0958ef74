// The connection of a rank or a launcher to the coordinator: the client's side of worker.proto.
#ifndef GRADSYNC_CLIENT_CONTROL_COORDINATOR_CLIENT_H_
#define GRADSYNC_CLIENT_CONTROL_COORDINATOR_CLIENT_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/control/activity_tracker.h"
#include "client/control/channel.h"
#include "client/control/journal.h"
#include "client/control/run_summary.h"
#include "common/mutex.h"
#include "gradsync/v1/worker.pb.h"
#include "gradsync/worker.h"

namespace gradsync::internal {

// A check that a blocked thread runs about every 50 ms, with no lock held. An error ends the wait.
using Poll = std::function<absl::Status()>;

// What a CoordinatorClient needs from the program that embeds it.
struct CoordinatorClientCallbacks {
  // Opens a stream to the coordinator: DialCoordinator(), or a test's double. Required.
  std::function<absl::StatusOr<std::unique_ptr<Channel>>(const WorkerOptions& options,
                                                         std::chrono::milliseconds timeout)>
      dial;
  // Lets a signal such as Ctrl-C end any wait. Its error also fails the client. May be empty.
  Poll interrupt = {};
  // Returns the rank's stack, or nothing, when the coordinator asks for it. Runs on one of the
  // client's threads. May be empty.
  std::function<std::optional<v1::Stack>(const v1::StackRequest&)> stack = {};
};

// Sends a process's messages to the coordinator, and delivers the answers. Thread-safe.
//
// The client sends heartbeats, prints findings and reconnects on threads of its own, so all that
// continues whatever the training script is doing. A lost stream only pauses the job: the client
// opens another and replays its Journal.
//
// The client *fails* when a finding stops the job, the coordinator refuses it or stays away, a
// transport fails, a wait is interrupted, or Close() is called. The first failure is final, and
// ends every current and future wait.
class CoordinatorClient {
 public:
  // Connects as the rank `options.rank`, and blocks until the coordinator has accepted it.
  static absl::StatusOr<std::shared_ptr<CoordinatorClient>> ForRank(
      const WorkerOptions& options, CoordinatorClientCallbacks callbacks);

  // Connects as a launcher. `pids` maps each rank that the launcher started to its process id.
  static absl::StatusOr<std::shared_ptr<CoordinatorClient>> ForLauncher(
      const WorkerOptions& options, const std::map<int, int>& pids,
      CoordinatorClientCallbacks callbacks);

  ~CoordinatorClient();

  // Returns this rank's policy for `kind`. A rank need not gather evidence for a kind of finding
  // that it ignores.
  [[nodiscard]] v1::Action ActionFor(v1::FindingKind kind) const;

  [[nodiscard]] const WorkerOptions& options() const { return options_; }
  ActivityTracker& activity() { return activity_; }
  RunSummary& summary() { return summary_; }

  // Returns OK, or the client's first failure.
  [[nodiscard]] absl::Status status() const;
  // Returns the finding that stopped the job, if any, even if the client had already failed for
  // another reason.
  [[nodiscard]] std::optional<Finding> stop() const;

  // Blocks until the client fails. Returns false if that was only because Close() was called.
  bool AwaitFailure();

  // Runs the `interrupt` callback, and then returns status().
  absl::Status CheckInterrupt();

  // Declares whether other threads of this rank may submit operations while one thread waits. If
  // so, the coordinator cannot conclude from a wait that the job is deadlocked. Until this is
  // called, the answer is yes once any thread but the process's main thread has submitted an
  // operation.
  void SetConcurrent(bool concurrent);
  [[nodiscard]] bool concurrent() const;

  // Queues a message that needs no answer. Never blocks, and does nothing after Close().
  void Send(v1::AttachRequest request);
  // Like Send(), for a message that the job can do without. It may be delayed for a moment, and is
  // dropped if too many messages are queued.
  void Offer(v1::AttachRequest request);
  // Like Send(), for a point-to-point transfer. Returns the transfer with its `count` filled in.
  v1::PeerTransfer NoteTransfer(v1::PeerTransfer transfer);
  // Queues an operation without blocking, and returns its request number for Await(). Returns zero
  // and sends nothing if the client has failed. An operation that gets no answer is delayed for a
  // moment, so that several can be written together.
  std::uint64_t Submit(v1::Operation operation);

  // A caller that queues many unanswered messages must test is_congested() before each, and if that
  // is true call AwaitRoom(), which blocks until the queue is shorter. That bounds the memory of a
  // rank that announces collectives faster than the coordinator reads them.
  [[nodiscard]] bool is_congested() const;
  absl::Status AwaitRoom();

  // Sends a message in reply to which the coordinator stops the job. Waits for that stop, and
  // returns its status.
  absl::Status RequestStop(v1::AttachRequest request);

  // Waits, for 50 ms at most, until the queued messages have been written. They then reach the
  // coordinator even if this process aborts.
  void Flush();

  // Returns a new handle for a group; see `OpenGroup.handle`.
  std::uint32_t NewHandle();
  // Notes that this rank will submit no more operations in the group `handle`.
  void ReleaseHandle(std::uint32_t handle);

  // Waits for the answer to `request`, a result of Submit(). Runs `transport_health` during the
  // wait, if it is given, and passes its error to ExplainFailure().
  absl::StatusOr<v1::Answer> Await(std::uint64_t request, const Poll& transport_health = {});

  // Waits until the coordinator has matched `request`, an operation of the group `handle` that gets
  // no answer, and has found nothing in it that stops the job.
  absl::Status AwaitMatch(std::uint32_t handle, std::uint64_t request);

  // Fails the client because tensors could not be moved, and returns the failure. `call` names the
  // framework's collective that failed, if it was one. The coordinator usually knows the real
  // cause, such as another rank's death, so this waits a few seconds for a finding. It returns
  // `transport_error` only if none comes.
  absl::Status ExplainFailure(const absl::Status& transport_error, std::string_view call = {});

  // Calls `listener` when the client fails, or at once if it already has. Unsubscribe() with the
  // same `key` cancels that. A listener runs under the client's lock, so it must neither block nor
  // call the client.
  void Subscribe(const void* key, std::function<void(const absl::Status&)> listener);
  void Unsubscribe(const void* key);

  // Sends a `Goodbye` with these three fields, waits briefly for the coordinator to end the stream,
  // and joins the threads. After a normal finish it prints the run's summary, if the options ask
  // for that. Later calls do nothing.
  void Close(std::string_view error = {}, std::string_view device_problem = {},
             bool unsupported = false);

 private:
  static absl::StatusOr<std::shared_ptr<CoordinatorClient>> Open(
      const WorkerOptions& options, v1::AttachRequest hello, CoordinatorClientCallbacks callbacks);
  CoordinatorClient(WorkerOptions options, v1::AttachRequest hello,
                    CoordinatorClientCallbacks callbacks);

  // The bodies of the three threads. The reader receives messages, and reconnects when a stream
  // ends. The writer drains `outbox_`. The ticker sends heartbeats and stacks, and notices a silent
  // coordinator.
  void ReadLoop();
  void WriteLoop();
  void TickLoop();

  // Waits until `condition` holds or the client has failed, and returns status(). `condition` runs
  // under `mutex_`, and `changed` signals when it may have come true.
  absl::Status AwaitCondition(ConditionVariable& changed, const std::function<bool()>& condition);

  // Handles a stream that ended with the status `end`, and dials until it has a new one. Returns
  // false if there will be no further stream.
  bool Reconnect(const absl::Status& end);
  void Receive(v1::AttachResponse response);
  void ReceiveNotice(const v1::Notice& notice);
  void Fail(const absl::Status& cause);

  // Adds `request` to the outbox. The writer sends an `urgent` message without waiting for a batch.
  void Enqueue(v1::AttachRequest request, bool urgent = true) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EnqueueHeartbeat(v1::Heartbeat heartbeat) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  [[nodiscard]] std::chrono::milliseconds ReconnectTimeLeft() const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Runs on every tick. Counts the coordinator's silence, and warns, redials or gives up.
  void WatchCoordinator() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FailLocked(const absl::Status& cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Fails with `cause` unless that is OK, ends the stream for good, and tells the threads to exit.
  void GiveUp(const absl::Status& cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const WorkerOptions options_;
  const CoordinatorClientCallbacks callbacks_;
  ActivityTracker activity_;
  RunSummary summary_;
  std::once_flag close_once_;

  mutable Mutex mutex_;
  ConditionVariable outbox_changed_;  // Wakes the writer.
  ConditionVariable inbox_changed_;   // Signals a message, a failure or the end.
  ConditionVariable failed_;          // Signals only the failure.
  ConditionVariable tick_wanted_;     // Wakes the ticker early.
  ConditionVariable written_;         // Signals that the writer has sent a batch.
  v1::AttachRequest hello_ ABSL_GUARDED_BY(mutex_);
  Journal journal_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Channel> channel_ ABSL_GUARDED_BY(mutex_);  // Null between streams.
  std::vector<v1::AttachRequest> outbox_ ABSL_GUARDED_BY(mutex_);
  bool outbox_is_urgent_ ABSL_GUARDED_BY(mutex_) = false;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  // The answers that Await() has not yet taken, by request number.
  std::map<std::uint64_t, v1::Answer> answers_ ABSL_GUARDED_BY(mutex_);
  std::map<const void*, std::function<void(const absl::Status&)>> listeners_
      ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  std::uint32_t last_handle_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<bool> declared_concurrent_ ABSL_GUARDED_BY(mutex_);
  bool used_off_main_thread_ ABSL_GUARDED_BY(mutex_) = false;
  // How long nothing has come from the coordinator: over all streams, and on the current stream.
  // This counts ticks instead of reading a clock, so that a job that was suspended as a whole does
  // not take the pause for a lost coordinator.
  std::int64_t silent_ticks_ ABSL_GUARDED_BY(mutex_) = 0;
  std::int64_t silent_ticks_on_channel_ ABSL_GUARDED_BY(mutex_) = 0;
  // The ticks since the coordinator's port began to refuse connections. Absent unless it does.
  std::optional<std::int64_t> ticks_refused_ ABSL_GUARDED_BY(mutex_);
  // Why the coordinator was last lost, for messages.
  std::string loss_reason_ ABSL_GUARDED_BY(mutex_) = "it does not answer: it is frozen or cut off";
  std::optional<v1::StackRequest> stack_wanted_ ABSL_GUARDED_BY(mutex_);
  bool welcomed_ ABSL_GUARDED_BY(mutex_) = false;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  bool was_healthy_at_close_ ABSL_GUARDED_BY(mutex_) = false;
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;  // There will be no further stream.

  std::thread reader_;
  std::thread writer_;
  std::thread ticker_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_CONTROL_COORDINATOR_CLIENT_H_
