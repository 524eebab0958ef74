// The thread that runs transfers of host memory over Gloo, one after another.
#ifndef GRADSYNC_CLIENT_TRANSPORT_GLOO_WORKER_H_
#define GRADSYNC_CLIENT_TRANSPORT_GLOO_WORKER_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/transport/monitor.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

struct GlooJob {
  using Collective = absl::FunctionRef<absl::Status()>;

  Transfer transfer;
  // The flat array. Shared, so that its slot may go while the job runs.
  std::shared_ptr<std::byte> flat;
  // Runs on the worker, and calls the collective once the array is filled. May be empty.
  std::function<absl::Status(Collective)> around;
  // Set by the worker; read it after Wait().
  std::optional<Clock::time_point> arrived_at;
};

// After a failure in its monitor and a call of Interrupt(), the worker closes its connections, so
// that peers fail too. It touches no connection while it has no job, and so then never fails.
class GlooWorker {
 public:
  // Connects `members`, which are ascending, and numbers them from 0 in transfers. Every member of
  // the group makes this call; one that is not among them is left on its own.
  static absl::StatusOr<std::unique_ptr<GlooWorker>> Connect(const TransportOptions& options,
                                                             std::vector<int> members,
                                                             std::shared_ptr<Monitor> monitor);
  static absl::StatusOr<std::unique_ptr<GlooWorker>> Connect(const TransportOptions& options,
                                                             std::shared_ptr<Monitor> monitor);

  // Drops unfinished jobs, without waiting for peers.
  ~GlooWorker();

  void Submit(std::shared_ptr<GlooJob> job);

  // Waits for a submitted job, or a failure.
  absl::Status Wait(const GlooJob& job);

  // Never blocks, and may be called from any thread.
  void Interrupt();

 private:
  class Shared;

  explicit GlooWorker(std::shared_ptr<Shared> shared);

  std::shared_ptr<Shared> shared_;
  std::thread thread_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_GLOO_WORKER_H_
