// A rank's or a launcher's connection to the coordinator.
#ifndef GRADSYNC_CLIENT_CONTROL_COORDINATOR_CLIENT_H_
#define GRADSYNC_CLIENT_CONTROL_COORDINATOR_CLIENT_H_

#include <chrono>
#include <condition_variable>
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
#include "client/control/channel.h"
#include "client/control/journal.h"
#include "client/observe/activity_tracker.h"
#include "client/observe/run_summary.h"
#include "gradsync/v1/worker.pb.h"
#include "gradsync/worker.h"

namespace gradsync::internal {

// Asked now and then during a wait, with no lock held. An error ends the wait.
using Poll = std::function<absl::Status()>;

struct LinkHooks {
  std::function<absl::StatusOr<std::unique_ptr<Channel>>(const WorkerOptions& options,
                                                         std::chrono::milliseconds timeout)>
      dial;
  // Lets a signal such as Ctrl-C end any wait, and with it the link. May be empty.
  Poll interrupt = {};
  // Answers a request for the rank's stack, on a thread of the link's. May be empty.
  std::function<std::optional<v1::Stack>(const v1::StackRequest&)> stack = {};
};

// Sends heartbeats, prints findings and reconnects on threads of its own, so all that goes on
// whatever the script is doing. A lost stream only pauses it. The first failure is final.
// Thread-safe.
class CoordinatorClient {
 public:
  static absl::StatusOr<std::shared_ptr<CoordinatorClient>> ForRank(const WorkerOptions& options,
                                                                    LinkHooks hooks);

  // `pids` has the process of each rank that the launcher started.
  static absl::StatusOr<std::shared_ptr<CoordinatorClient>> ForLauncher(
      const WorkerOptions& options, const std::map<int, int>& pids, LinkHooks hooks);

  ~CoordinatorClient();

  // This rank's policy for `kind`. It need gather no evidence of a kind that it ignores.
  [[nodiscard]] v1::Action ActionFor(v1::FindingKind kind) const;

  [[nodiscard]] const WorkerOptions& options() const { return options_; }
  ActivityTracker& progress() { return progress_; }
  RunSummary& summary() { return summary_; }

  // OK until the link fails.
  [[nodiscard]] absl::Status status() const;
  // The finding that stopped the job, even if the link had failed before.
  [[nodiscard]] std::optional<Finding> stop() const;

  // status(), after giving `interrupt` its turn.
  absl::Status CheckInterrupt();

  // Says whether other threads may give operations while one waits. Until this is called, they may
  // once any but the process's main thread has given one.
  void SetConcurrent(bool concurrent);
  [[nodiscard]] bool concurrent() const;

  // These queue a message, and never block. They do nothing after Close().
  void Send(v1::AttachRequest request);
  // Returns the transfer with its count.
  v1::PeerTransfer NoteTransfer(v1::PeerTransfer transfer);
  // Returns the request. One that gets no answer is held for a moment, to go out in a batch.
  std::uint64_t Submit(v1::Operation operation);

  // Whether so much is queued that a sender of announcements must call AwaitRoom() first. That
  // bounds the memory of a rank that announces faster than the coordinator reads.
  [[nodiscard]] bool is_congested() const;
  absl::Status AwaitRoom();

  // Sends a message for which the coordinator stops the job, and returns that stop.
  absl::Status RequestStop(v1::AttachRequest request);

  // Waits, for a moment at most, until what is queued has been written. It then reaches the
  // coordinator even if this process aborts.
  void Flush();

  // A number that this link has not used, for a group's handle.
  std::uint32_t NewHandle();
  // The rank will give nothing more in the group of this handle.
  void ReleaseHandle(std::uint32_t handle);

  // Waits for the answer. An error from `transport_health` is handled as by ExplainFailure().
  absl::StatusOr<v1::Answer> Await(std::uint64_t request, const Poll& transport_health = {});

  // Fails the link because tensors could not be moved, perhaps by the framework's `call`. The
  // coordinator usually knows a better cause, so this waits briefly for its finding and returns it.
  absl::Status ExplainFailure(const absl::Status& transport_error, std::string_view call = {});

  // Calls `listener` when the link fails, or now if it has, unless Unsubscribe(key) came first. It
  // must neither block nor use the link.
  void Subscribe(const void* key, std::function<void(const absl::Status&)> listener);
  void Unsubscribe(const void* key);

  // Says goodbye and waits briefly for the coordinator to take it. Idempotent.
  void Close(std::string_view error = {}, std::string_view device_problem = {});

 private:
  static absl::StatusOr<std::shared_ptr<CoordinatorClient>> Open(const WorkerOptions& options,
                                                                 v1::AttachRequest hello,
                                                                 LinkHooks hooks);
  CoordinatorClient(WorkerOptions options, v1::AttachRequest hello, LinkHooks hooks);

  // Each is a thread.
  void ReadLoop();
  void WriteLoop();
  void TickLoop();

  // Waits until `condition`, which is read under `mutex_`, holds or the link has failed.
  absl::Status AwaitCondition(const std::function<bool()>& condition);

  // Returns whether a new stream has taken the place of one that ended with `end`.
  bool Reconnect(const absl::Status& end);
  void Receive(v1::AttachResponse response);
  void ReceiveNotice(const v1::Notice& notice);
  void Fail(const absl::Status& cause);

  // These need `mutex_`.
  void Enqueue(v1::AttachRequest request, bool urgent = true);
  void EnqueueHeartbeat(v1::Heartbeat heartbeat);
  [[nodiscard]] std::chrono::milliseconds ReconnectTimeLeft() const;
  void WatchCoordinator();
  void FailLocked(const absl::Status& cause);
  void GiveUp(const absl::Status& cause);

  const WorkerOptions options_;
  const LinkHooks hooks_;
  ActivityTracker progress_;
  RunSummary summary_;
  std::once_flag close_once_;

  mutable std::mutex mutex_;  // Guards all below.
  std::condition_variable outbox_changed_;
  std::condition_variable inbox_changed_;
  std::condition_variable tick_wanted_;
  std::condition_variable written_;
  v1::AttachRequest hello_;
  Journal journal_;
  std::shared_ptr<Channel> channel_;  // Null between streams.
  std::vector<v1::AttachRequest> outbox_;
  bool outbox_is_urgent_ = false;
  bool writing_ = false;
  std::map<std::uint64_t, v1::Answer> answers_;
  std::map<const void*, std::function<void(const absl::Status&)>> listeners_;
  absl::Status failure_;
  std::uint32_t last_handle_ = 0;
  std::optional<bool> declared_concurrent_;
  bool used_off_main_thread_ = false;
  // Counted, not timed, so that a job that was suspended as a whole raises no alarm.
  std::int64_t ticks_without_news_ = 0;
  std::int64_t ticks_without_news_on_channel_ = 0;
  std::optional<std::int64_t> ticks_refused_;  // Present while the port refuses connections.
  std::string last_loss_ = "it does not answer: it is frozen or cut off";
  std::optional<v1::StackRequest> stack_wanted_;
  bool welcomed_ = false;
  bool closing_ = false;
  bool ended_ = false;  // There will be no further stream.

  std::thread reader_;
  std::thread writer_;
  std::thread ticker_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_CONTROL_COORDINATOR_CLIENT_H_
