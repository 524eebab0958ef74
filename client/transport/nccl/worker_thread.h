// The one thread that calls NCCL on behalf of a transport.
#ifndef GRADSYNC_CLIENT_TRANSPORT_NCCL_WORKER_THREAD_H_
#define GRADSYNC_CLIENT_TRANSPORT_NCCL_WORKER_THREAD_H_

#include <future>
#include <memory>
#include <thread>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/transport/gpu/device.h"
#include "client/transport/gpu/staging.h"
#include "client/transport/nccl/api.h"
#include "client/transport/support/monitor.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

// One transfer for an NcclWorkerThread to run.
struct NcclTask {
  Transfer transfer;
  // The flat array, with its packing already queued. Only the worker may use it from Submit() until
  // the task is launched.
  std::shared_ptr<Staging> staging;

  // These three are accessed only under the monitor's lock.
  bool launched = false;   // The collective's kernel is on the stream.
  bool completed = false;  // The GPU has run that kernel.
  bool awaited = false;    // The caller is blocked in NcclWorkerThread::AwaitCompletion().
};

// Launches tasks in order, and watches them for errors and the timeout.
//
// After any failure is recorded in the monitor, the worker aborts the communicator. An idle worker
// does not poll NCCL, so a peer that exits after the last transfer causes no failure.
class NcclWorkerThread {
 public:
  static absl::StatusOr<std::unique_ptr<NcclWorkerThread>> Connect(const TransportOptions& options,
                                                                   std::shared_ptr<Monitor> monitor,
                                                                   std::shared_ptr<Device> device,
                                                                   const NcclApi& nccl);

  // Tells the thread to drop the unfinished tasks and free the communicator. If that takes more
  // than a few seconds, the destructor returns and the thread goes on by itself.
  ~NcclWorkerThread();

  void Submit(std::shared_ptr<NcclTask> task);

  // Waits until the task's kernel is on the stream. Any later use of the task's Staging is then
  // ordered after the collective.
  absl::Status AwaitLaunch(const NcclTask& task);

  // Waits until the GPU has run the task. OK means that this member did not abort it.
  absl::Status AwaitCompletion(NcclTask& task);

 private:
  class Shared;

  explicit NcclWorkerThread(std::shared_ptr<Shared> shared);

  std::shared_ptr<Shared> shared_;
  std::future<void> exited_;
  std::thread thread_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_NCCL_WORKER_THREAD_H_
