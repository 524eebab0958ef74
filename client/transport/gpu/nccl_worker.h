// The one thread that calls NCCL for a transport.
#ifndef GRADSYNC_CLIENT_TRANSPORT_GPU_NCCL_WORKER_H_
#define GRADSYNC_CLIENT_TRANSPORT_GPU_NCCL_WORKER_H_

#include <future>
#include <memory>
#include <thread>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/transport/gpu/device.h"
#include "client/transport/gpu/nccl_api.h"
#include "client/transport/gpu/staging.h"
#include "client/transport/monitor.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

struct NcclJob {
  Transfer transfer;
  // Packed already. The worker's alone from Submit() until the job is launched.
  std::shared_ptr<Staging> staging;

  // Guarded by the monitor.
  bool launched = false;
  bool completed = false;
  bool claimed = false;
};

// Launches jobs in order, and watches them for errors and the timeout. After any failure in its
// monitor it aborts the communicator, and the results still outstanding unpack as NaN. While it has
// no job it asks NCCL nothing, and so then never fails.
class NcclWorker {
 public:
  static absl::StatusOr<std::unique_ptr<NcclWorker>> Connect(const TransportOptions& options,
                                                             std::shared_ptr<Monitor> monitor,
                                                             std::shared_ptr<Device> device,
                                                             const NcclApi& nccl);

  // Has the thread complete the claimed jobs, drop the rest and free the communicator. If that
  // takes more than a few seconds, it goes on in the background.
  ~NcclWorker();

  void Submit(std::shared_ptr<NcclJob> job);

  // Waits until the job's kernel is on the stream, and its staging's chain includes it.
  absl::Status AwaitLaunch(const NcclJob& job);

  // AwaitLaunch(), and promises the result to the caller: destruction will not abort the job.
  absl::Status Claim(NcclJob& job);

  // Waits for the GPU.
  absl::Status AwaitCompletion(const NcclJob& job);

 private:
  class Shared;

  explicit NcclWorker(std::shared_ptr<Shared> shared);

  std::shared_ptr<Shared> shared_;
  std::future<void> exited_;
  std::thread thread_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_GPU_NCCL_WORKER_H_
