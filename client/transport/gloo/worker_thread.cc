#include "client/transport/gloo/worker_thread.h"

#include <algorithm>
#include <deque>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "client/transport/gloo/collectives.h"
#include "client/transport/gloo/mesh.h"
#include "client/transport/support/backend.h"
#include "client/transport/support/thread.h"
#include "common/status_macros.h"

namespace gradsync::internal {

// Everything that the worker's thread uses. The thread owns a share of this state, so the
// destructor of GlooWorkerThread can detach a thread that is stuck.
class GlooWorkerThread::Shared {
 public:
  Shared(const TransportOptions& options, const std::vector<int>& members,
         std::shared_ptr<Monitor> shared_monitor)
      : monitor(std::move(shared_monitor)), mesh(options, members, *monitor) {}

  void Run() {
    absl::Status status = Connect();
    while (status.ok()) status = RunNextTask();
    monitor->Fail(status).IgnoreError();
    mesh.Close();
  }

  const std::shared_ptr<Monitor> monitor;
  Mesh mesh;

  std::optional<std::string> own_address ABSL_GUARDED_BY(monitor->mutex());
  std::vector<std::string> addresses ABSL_GUARDED_BY(monitor->mutex());
  bool connecting ABSL_GUARDED_BY(monitor->mutex()) = false;
  bool connected ABSL_GUARDED_BY(monitor->mutex()) = false;
  std::deque<std::shared_ptr<GlooTask>> tasks ABSL_GUARDED_BY(monitor->mutex());

 private:
  absl::Status Connect() {
    GRADSYNC_ASSIGN_OR_RETURN(std::string address, mesh.Listen());
    monitor->Update([&] {
      monitor->AssumeHeld();
      own_address = std::move(address);
    });
    std::vector<std::string> exchanged;
    while (exchanged.empty()) {
      GRADSYNC_RETURN_IF_ERROR(monitor->Await([&] {
        monitor->AssumeHeld();
        exchanged = addresses;
        return connecting = !exchanged.empty();
      }));
    }
    absl::Status status = mesh.Connect(exchanged);
    monitor->Update([&] {
      monitor->AssumeHeld();
      connecting = false;
      connected = status.ok();
    });
    return status;
  }

  absl::Status RunNextTask() {
    std::shared_ptr<GlooTask> task;
    GRADSYNC_RETURN_IF_ERROR(monitor->Await([&] {
      monitor->AssumeHeld();
      if (tasks.empty()) return false;
      task = std::move(tasks.front());
      tasks.pop_front();
      return true;
    }));
    if (task == nullptr) return absl::OkStatus();
    const auto run = [&] {
      return RunCollective(mesh, task->transfer, task->flat.get(), scratch_);
    };
    GRADSYNC_RETURN_IF_ERROR(task->around ? task->around(run) : run());
    monitor->Update([&] { task->arrived_at = Clock::now(); });
    return absl::OkStatus();
  }

  std::vector<std::byte> scratch_;
};

absl::StatusOr<std::unique_ptr<GlooWorkerThread>> GlooWorkerThread::Connect(
    const TransportOptions& options, std::shared_ptr<Monitor> monitor) {
  std::vector<int> everyone(options.size);
  std::iota(everyone.begin(), everyone.end(), 0);
  return Connect(options, std::move(everyone), std::move(monitor));
}

absl::StatusOr<std::unique_ptr<GlooWorkerThread>> GlooWorkerThread::Connect(
    const TransportOptions& options, std::vector<int> members, std::shared_ptr<Monitor> monitor) {
  if (!std::ranges::binary_search(members, options.member)) members = {options.member};
  const auto shared = std::make_shared<Shared>(options, members, std::move(monitor));
  std::unique_ptr<GlooWorkerThread> worker(new GlooWorkerThread(shared));
  GRADSYNC_ASSIGN_OR_RETURN(worker->thread_,
                            StartThread("gradsync-gloo", [shared] { shared->Run(); }));
  std::string own_address;
  GRADSYNC_RETURN_IF_ERROR(shared->monitor->AwaitPolling([&] {
    shared->monitor->AssumeHeld();
    own_address = shared->own_address.value_or("");
    return shared->own_address.has_value();
  }));
  GRADSYNC_ASSIGN_OR_RETURN(std::vector<std::string> addresses,
                            Exchange(options, *shared->monitor, std::move(own_address)));
  shared->monitor->Update([&] {
    shared->monitor->AssumeHeld();
    for (const int member : members) shared->addresses.push_back(std::move(addresses[member]));
  });
  GRADSYNC_RETURN_IF_ERROR(shared->monitor->AwaitPolling(
      [&] {
        shared->monitor->AssumeHeld();
        return shared->connected;
      },
      [&] { worker->Interrupt(); }));
  return worker;
}

GlooWorkerThread::GlooWorkerThread(std::shared_ptr<Shared> shared) : shared_(std::move(shared)) {}

GlooWorkerThread::~GlooWorkerThread() {
  shared_->monitor->StopReporting();
  shared_->monitor->Abort(absl::CancelledError("the transport was destroyed")).IgnoreError();
  Interrupt();
  if (!thread_.joinable()) return;
  // Nothing can wake the thread while Gloo waits for a peer to connect, so joining it could take
  // until the timeout.
  bool may_be_stuck = false;
  shared_->monitor->Update([&] {
    shared_->monitor->AssumeHeld();
    may_be_stuck = shared_->connecting;
  });
  if (may_be_stuck) {
    thread_.detach();
  } else {
    thread_.join();
  }
}

void GlooWorkerThread::Submit(std::shared_ptr<GlooTask> task) {
  shared_->monitor->Update([&] {
    shared_->monitor->AssumeHeld();
    shared_->tasks.push_back(std::move(task));
  });
}

absl::Status GlooWorkerThread::Wait(const GlooTask& task) {
  return shared_->monitor->AwaitPolling([&] { return task.arrived_at.has_value(); },
                                        [this] { Interrupt(); });
}

void GlooWorkerThread::Interrupt() { shared_->mesh.Interrupt(); }

}  // namespace gradsync::internal
