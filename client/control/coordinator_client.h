// A process's membership of its job: its part in the vote, its stream to the coordinator, and
// whether the job has failed.
#ifndef GRADSYNC_CLIENT_CONTROL_COORDINATOR_CLIENT_H_
#define GRADSYNC_CLIENT_CONTROL_COORDINATOR_CLIENT_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <thread>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/control/activity_tracker.h"
#include "client/control/coordinator_stream.h"
#include "client/control/pending_stop.h"
#include "client/control/run_summary.h"
#include "client/vote/vote_node.h"
#include "common/mutex.h"
#include "gradsync/v1/worker.pb.h"
#include "gradsync/worker.h"

namespace gradsync::internal {

// A check that a blocked thread runs about every 50 ms, with no lock held. An error ends the wait.
using Poll = std::function<absl::Status()>;

// What a CoordinatorClient needs to know of the program that embeds it.
struct Embedding {
  // Opens a stream to the coordinator: DialCoordinator(), or a test's double. Required.
  Dialler dial;
  // Lets a signal such as Ctrl-C end any wait. Its error also fails the client. May be empty.
  Poll interrupt = {};
  // Returns the rank's stack, or nothing, when the coordinator asks for it. Runs on one of the
  // client's threads. May be empty.
  std::function<std::optional<v1::Stack>(const v1::StackRequest&)> stack = {};
  // As in VoteOptions. A rank that has no store needs the coordinator in order to start.
  bool one_node = false;
  bool has_store = false;
};

// Sends heartbeats and prints findings on threads of its own, so all that continues whatever the
// training script is doing. Thread-safe.
//
// The client *fails* when the job is stopped, the coordinator dismisses the process, a transport
// fails, a wait is interrupted, or Close() is called. The first failure is final, and ends every
// current and future wait. A coordinator that is away is no failure.
class CoordinatorClient final : private CoordinatorStream::Owner, private VoteListener {
 public:
  // Joins the job as the rank `options.rank`. Fails if the coordinator refuses it.
  static absl::StatusOr<std::shared_ptr<CoordinatorClient>> ForRank(const WorkerOptions& options,
                                                                    Embedding embedding);

  // Connects as a launcher, which has no vote. `pids` maps each rank that the launcher started to
  // its process id. `options.on_finding` gets only the findings that this launcher is chosen to
  // show, so that each reaches one launcher of the job.
  static absl::StatusOr<std::shared_ptr<CoordinatorClient>> ForLauncher(
      const WorkerOptions& options, const std::map<int, int>& pids, Dialler dial);

  ~CoordinatorClient() override;

  // Returns this rank's policy for `kind`. A rank need not gather evidence for a kind of finding
  // that it ignores.
  [[nodiscard]] v1::Action ActionFor(v1::FindingKind kind) const;

  [[nodiscard]] const WorkerOptions& options() const { return options_; }
  ActivityTracker& activity() { return activity_; }
  RunSummary& summary() { return summary_; }
  // See CoordinatorStream::is_away().
  [[nodiscard]] bool is_coordinator_away() const { return stream_.is_away(); }
  // For a launcher: whether ranks were attached when the coordinator last answered a heartbeat.
  [[nodiscard]] bool job_has_ranks() const { return job_has_ranks_; }
  VoteNode& vote() { return *vote_; }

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

  // Both queue a message for the coordinator, never block, and do nothing after Close(). Offer()
  // lets it wait for a batch.
  void Send(v1::AttachRequest request) { stream_.Send(std::move(request), /*is_urgent=*/true); }
  void Offer(v1::AttachRequest request) { stream_.Send(std::move(request), /*is_urgent=*/false); }
  // Like Offer(), for a point-to-point transfer. Returns the transfer with its `count` filled in.
  v1::PeerTransfer NoteTransfer(v1::PeerTransfer transfer) {
    return stream_.SendTransfer(std::move(transfer));
  }
  // See CoordinatorStream::Flush().
  void Flush() { stream_.Flush(); }

  // Submits an operation to the vote without blocking, and returns its request number. Returns zero
  // and submits nothing if the client has failed.
  std::uint64_t Submit(v1::Operation operation);

  // Waits in the group `handle` until `is_done`, which runs under the vote's lock. Runs
  // `transport_health` during the wait, if it is given, and passes its error to ExplainFailure().
  absl::Status Await(std::uint32_t handle, absl::FunctionRef<bool(VoteRouter&)> is_done,
                     const Poll& transport_health = {});

  // Stops the job because of a `NonFiniteUpdate` or an `UnreducedUpdate`, and returns the failure.
  absl::Status RequestStop(v1::AttachRequest request);

  // Fails the client because tensors could not be moved, and returns the failure. `call` names the
  // framework's collective that failed, if it was one. The real cause is usually another rank's
  // death, so this waits a few seconds for a finding. It returns `transport_error` only if none
  // comes.
  absl::Status ExplainFailure(const absl::Status& transport_error, std::string_view call = {});

  // Calls `listener` when the client fails, or at once if it already has. Unsubscribe() with the
  // same `key` cancels that. A listener runs under the client's lock, so it must neither block nor
  // call the client.
  void Subscribe(const void* key, std::function<void(const absl::Status&)> listener);
  void Unsubscribe(const void* key);

  // Leaves the vote, sends a `Goodbye` with these three fields, waits briefly for the coordinator's
  // last findings, and joins the threads. After a normal finish it prints the run's summary, if the
  // options ask for that. Later calls do nothing.
  void Close(std::string_view error = {}, std::string_view device_problem = {},
             bool unsupported = false);

 private:
  CoordinatorClient(WorkerOptions options, v1::Settings settings, Embedding embedding);
  absl::Status Open(v1::AttachRequest hello, bool needs_coordinator);

  void OnResponse(const v1::AttachResponse& response) override;
  void OnDismissed(const absl::Status& reason) override { Fail(reason); }
  void WithResume(absl::FunctionRef<void(v1::Resume)> use) override;

  void OnReport(v1::AttachRequest message) override;
  void OnDecided(std::uint32_t handle, std::uint64_t decided) override;
  void OnRefused(const v1::Refusal& refusal, const v1::Operation& operation) override;
  void OnPeerStop(const v1::Finding& finding) override;

  // The body of the ticker thread, which sends heartbeats and stacks, and lets stops take effect.
  void TickLoop();
  void SendHeartbeat(v1::Heartbeat heartbeat);
  void SendStack(const v1::StackRequest& request);
  // Does what the coordinator would do about a wait of this rank that has lasted for `waited`.
  void JudgeWait(const v1::Wait& wait, std::chrono::milliseconds waited);

  // Returns `finding` with the job's name, and with this rank's step if it has none.
  [[nodiscard]] v1::Finding Completed(v1::Finding finding) const;
  void OnNotice(const v1::Notice& notice);
  void Suspect(const v1::Finding& finding);
  // Does what `pending_stop_` says is due, `elapsed` after the last check.
  void CheckPendingStop(std::chrono::milliseconds elapsed) ABSL_LOCKS_EXCLUDED(mutex_);
  // Shows a stop that did not come from the coordinator, and that the coordinator cannot show.
  void ShowOwnStop(const v1::Finding& finding);
  void Fail(const absl::Status& cause) ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns whether the client has failed within 50 ms.
  bool HasFailedSoon();

  const WorkerOptions options_;
  const v1::Settings settings_;
  const Embedding embedding_;
  ActivityTracker activity_;
  RunSummary summary_;
  std::once_flag close_once_;
  std::atomic<bool> job_has_ranks_ = true;

  // Locks are taken in this order: the vote's, then `mutex_`, then the stream's.
  mutable Mutex mutex_;
  ConditionVariable failed_;
  ConditionVariable tick_wanted_;  // Wakes the ticker early.
  std::map<const void*, std::function<void(const absl::Status&)>> listeners_
      ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  PendingStop pending_stop_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::Finding> stop_ ABSL_GUARDED_BY(mutex_);  // Set when the stop takes effect.
  bool has_news_of_stop_ ABSL_GUARDED_BY(mutex_) = false;    // `pending_stop_` needs a check.
  bool has_posted_stop_ ABSL_GUARDED_BY(mutex_) = false;     // `on_finding` has had a stop.
  std::optional<bool> declared_concurrent_ ABSL_GUARDED_BY(mutex_);
  bool used_off_main_thread_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<v1::StackRequest> stack_wanted_ ABSL_GUARDED_BY(mutex_);
  bool was_healthy_at_close_ ABSL_GUARDED_BY(mutex_) = false;
  bool has_ended_ ABSL_GUARDED_BY(mutex_) = false;

  CoordinatorStream stream_;
  std::unique_ptr<VoteNode> vote_;  // Null for a launcher.
  std::thread ticker_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_CONTROL_COORDINATOR_CLIENT_H_
