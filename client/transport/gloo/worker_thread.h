// A thread that runs transfers of host memory over Gloo, one after another, while the caller goes
// on with backward.
#ifndef GRADSYNC_CLIENT_TRANSPORT_GLOO_WORKER_THREAD_H_
#define GRADSYNC_CLIENT_TRANSPORT_GLOO_WORKER_THREAD_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/transport/support/monitor.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

// One transfer for a GlooWorkerThread to run.
struct GlooTask {
  using Collective = absl::FunctionRef<absl::Status()>;

  Transfer transfer;
  // The flat array. The task owns a share, so that the slot may be destroyed while the task runs.
  std::shared_ptr<std::byte> flat;
  // If set, the worker calls this function instead of running the collective itself, and passes the
  // collective as the argument. The function can thus fill the flat array first and distribute the
  // result afterwards.
  std::function<absl::Status(Collective)> around;
  // When the task completed. The worker sets this under the monitor's lock, so read it only after
  // Wait().
  std::optional<Clock::time_point> arrived_at;
};

// Owns the thread and its Mesh.
//
// After a failure is recorded in the monitor and Interrupt() is called, the worker closes its
// connections, so that peers fail too. An idle worker does not look at its connections, so a peer
// that exits after the last transfer causes no failure.
class GlooWorkerThread {
 public:
  // Connects `members`, an ascending list of members of the group. Transfers number them from 0 in
  // that order. Every member of the group must make this call, because it uses `options.exchange`.
  // A member that is not in the list gets a worker with no peers.
  static absl::StatusOr<std::unique_ptr<GlooWorkerThread>> Connect(
      const TransportOptions& options, std::vector<int> members, std::shared_ptr<Monitor> monitor);
  // Connects all members of the group.
  static absl::StatusOr<std::unique_ptr<GlooWorkerThread>> Connect(
      const TransportOptions& options, std::shared_ptr<Monitor> monitor);

  // Drops unfinished tasks, and does not wait for peers.
  ~GlooWorkerThread();

  // Queues `task` and returns at once. Tasks run in the order of submission.
  void Submit(std::shared_ptr<GlooTask> task);

  // Waits until `task`, which was submitted, is complete or the transport has failed.
  absl::Status Wait(const GlooTask& task);

  // Calls Mesh::Interrupt(). Never blocks, and may be called from any thread.
  void Interrupt();

 private:
  class Shared;

  explicit GlooWorkerThread(std::shared_ptr<Shared> shared);

  std::shared_ptr<Shared> shared_;
  std::thread thread_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_GLOO_WORKER_THREAD_H_
