// A rank's or a launcher's connection to the coordinator.
#ifndef GRADSYNC_CLIENT_LINK_H_
#define GRADSYNC_CLIENT_LINK_H_

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/channel.h"
#include "client/progress.h"
#include "gradsync/v1/worker.pb.h"
#include "gradsync/worker.h"

namespace gradsync::internal {

// Asked now and then during a wait, with no lock held. An error ends the wait.
using Poll = std::function<absl::Status()>;

// Sends heartbeats and prints findings on threads of its own, so both go on whatever the script is
// doing. The first failure is final. Thread-safe.
class Link {
 public:
  // `interrupt` lets a signal such as Ctrl-C end any wait, and with it the link. It may be empty.
  static absl::StatusOr<std::shared_ptr<Link>> ForRank(const WorkerOptions& options,
                                                       Poll interrupt = {});

  // `pids` has the process of each rank that the launcher started.
  static absl::StatusOr<std::shared_ptr<Link>> ForLauncher(const WorkerOptions& options,
                                                           const std::map<int, int>& pids);

  ~Link();

  [[nodiscard]] const WorkerOptions& options() const { return options_; }
  Progress& progress() { return progress_; }

  // OK until the link fails.
  [[nodiscard]] absl::Status status() const;

  // status(), after giving `interrupt` its turn.
  absl::Status CheckInterrupt();

  // Queues a message. Never blocks; does nothing after Close().
  void Send(v1::AttachRequest request);

  // A number that this link has not used, for a group's handle.
  std::uint32_t NewHandle();

  // Queues an operation, and returns the request to await.
  std::uint64_t Submit(v1::Operation operation);

  // Waits for the answer. An error from `transport_health` is handled as by ExplainFailure().
  absl::StatusOr<v1::Answer> Await(std::uint64_t request, const Poll& transport_health = {});

  // Fails the link because tensors could not be moved. The coordinator usually knows a better cause
  // than the transport does, so this waits briefly for its finding and returns that.
  absl::Status ExplainFailure(const absl::Status& transport_error);

  // Calls `listener` when the link fails, or now if it has, unless Unsubscribe(key) came first. It
  // must neither block nor use the link.
  void Subscribe(const void* key, std::function<void(const absl::Status&)> listener);
  void Unsubscribe(const void* key);

  // Says goodbye and waits briefly for the coordinator to take it. Idempotent.
  void Close(std::string_view error = {});

 private:
  static absl::StatusOr<std::shared_ptr<Link>> Open(const WorkerOptions& options,
                                                    v1::AttachRequest hello, Poll interrupt);
  Link(WorkerOptions options, std::unique_ptr<Channel> channel, Poll interrupt);

  void ReadLoop();
  void WriteLoop();
  void Receive(v1::AttachResponse response);
  void Fail(const absl::Status& cause);
  void FailLocked(const absl::Status& cause);

  const WorkerOptions options_;
  const std::unique_ptr<Channel> channel_;
  const Poll interrupt_;
  Progress progress_;
  std::once_flag close_once_;

  mutable std::mutex mutex_;  // Guards all below.
  std::condition_variable outbox_changed_;
  std::condition_variable inbox_changed_;
  std::vector<v1::AttachRequest> outbox_;
  std::map<std::uint64_t, v1::Answer> answers_;
  std::map<const void*, std::function<void(const absl::Status&)>> listeners_;
  absl::Status failure_;
  std::uint64_t last_request_ = 0;
  std::uint32_t last_handle_ = 0;
  // Counted, not timed, so that a job that was suspended as a whole raises no alarm.
  int unanswered_heartbeats_ = 0;
  bool welcomed_ = false;
  bool closing_ = false;
  bool ended_ = false;

  std::thread reader_;
  std::thread writer_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_LINK_H_
