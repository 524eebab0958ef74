#include "client/transport/nccl/worker_thread.h"

#include <deque>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "client/transport/nccl/communicator.h"
#include "client/transport/support/backend.h"
#include "client/transport/support/thread.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

// How often the thread polls NCCL. It polls often while that holds something up: a launch, which
// usually takes microseconds, or a collective that the caller waits for.
constexpr std::chrono::microseconds kUrgentPollInterval{20};
constexpr std::chrono::milliseconds kWatchInterval{1};

// At shutdown, how long running tasks get to complete. It is also how long the communicator
// outlives its last collective, whose data NCCL may still be sending to the peers.
constexpr std::chrono::milliseconds kShutdownGrace{250};
// How long the destructor waits for the thread before it detaches the thread.
constexpr std::chrono::seconds kAbandonAfter{3};

}  // namespace

// Everything that the worker's thread uses. The thread owns a share of this state, so the
// destructor of NcclWorkerThread can detach a thread that is still busy.
class NcclWorkerThread::Shared {
 public:
  Shared(const TransportOptions& options, std::shared_ptr<Monitor> shared_monitor,
         std::shared_ptr<Device> device, const NcclApi& nccl)
      : monitor(std::move(shared_monitor)),
        device_(std::move(device)),
        timeout_(options.timeout),
        communicator_(nccl, options.member, options.size) {}

  void Run() {
    absl::Status status = Connect();
    if (status.ok()) status = Serve();
    if (status.ok()) {
      monitor->Pause(last_progress_ + kShutdownGrace - Clock::now()).IgnoreError();
    } else {
      monitor->Fail(status).IgnoreError();
    }
    Abort();
    ReleaseResources().IgnoreError();
    exited.set_value();
  }

  const std::shared_ptr<Monitor> monitor;
  std::promise<void> exited;

  std::optional<std::string> introduction ABSL_GUARDED_BY(monitor->mutex());
  std::vector<std::string> introductions ABSL_GUARDED_BY(monitor->mutex());
  bool connected ABSL_GUARDED_BY(monitor->mutex()) = false;
  bool closing ABSL_GUARDED_BY(monitor->mutex()) = false;
  std::deque<std::shared_ptr<NcclTask>> queued ABSL_GUARDED_BY(monitor->mutex());

 private:
  struct Running {
    std::shared_ptr<NcclTask> task;
    CudaEvent done;
  };

  [[nodiscard]] CudaApi& cuda() const { return device_->cuda(); }
  [[nodiscard]] bool IsBusy() const { return launching_ != nullptr || !running_.empty(); }

  absl::Status Connect() {
    GRADSYNC_RETURN_IF_ERROR(device_->AdoptThread());
    GRADSYNC_ASSIGN_OR_RETURN(stream_, device_->CreateStream());
    GRADSYNC_ASSIGN_OR_RETURN(std::string own, communicator_.Introduce());
    monitor->Update([&] {
      monitor->AssumeHeld();
      introduction = std::move(own);
    });
    std::vector<std::string> exchanged;
    while (exchanged.empty()) {
      GRADSYNC_RETURN_IF_ERROR(monitor->Await([&] {
        monitor->AssumeHeld();
        exchanged = introductions;
        return !exchanged.empty();
      }));
    }
    GRADSYNC_RETURN_IF_ERROR(communicator_.Init(exchanged));
    GRADSYNC_RETURN_IF_ERROR(AwaitCommunicator(timeout_));
    monitor->Update([&] {
      monitor->AssumeHeld();
      connected = true;
    });
    return absl::OkStatus();
  }

  absl::Status AwaitCommunicator(std::chrono::milliseconds limit) {
    const Clock::time_point deadline = Clock::now() + limit;
    while (true) {
      GRADSYNC_ASSIGN_OR_RETURN(const bool ready, communicator_.Poll());
      if (ready) return absl::OkStatus();
      if (Clock::now() >= deadline) {
        return absl::DeadlineExceededError(
            absl::StrFormat("NCCL waited %d ms for the other members", limit.count()));
      }
      GRADSYNC_RETURN_IF_ERROR(monitor->Pause(kWatchInterval));
    }
  }

  // Launches queued tasks and watches running ones. Returns OK once the NcclWorkerThread is being
  // destroyed and nothing is running.
  absl::Status Serve() {
    while (true) {
      std::shared_ptr<NcclTask> next;
      bool is_closing = false;
      const auto take_next = [&] {
        monitor->AssumeHeld();
        is_closing = closing;
        is_awaited_ = !running_.empty() && running_.front().task->awaited;
        if (closing) return !IsBusy();
        if (launching_ != nullptr || queued.empty()) return false;
        next = std::move(queued.front());
        queued.pop_front();
        return true;
      };
      GRADSYNC_RETURN_IF_ERROR(IsBusy() ? monitor->Await(take_next, PollInterval())
                                        : monitor->Await(take_next));
      if (is_closing && !IsBusy()) return absl::OkStatus();
      if (is_closing) GRADSYNC_RETURN_IF_ERROR(CheckShutdownGrace());
      if (next != nullptr) GRADSYNC_RETURN_IF_ERROR(BeginLaunch(std::move(next)));
      if (IsBusy()) GRADSYNC_RETURN_IF_ERROR(Watch());
    }
  }

  // Polls quickly only at the start of a launch. A launch that takes longer is waiting for peers to
  // connect, and is not worth spinning for.
  [[nodiscard]] Clock::duration PollInterval() const {
    const bool imminent = launching_ != nullptr && Clock::now() < launch_began_ + kWatchInterval;
    return imminent || is_awaited_ ? kUrgentPollInterval : kWatchInterval;
  }

  absl::Status BeginLaunch(std::shared_ptr<NcclTask> task) {
    launch_began_ = Clock::now();
    if (!IsBusy()) last_progress_ = launch_began_;
    GRADSYNC_RETURN_IF_ERROR(task->staging->BeginUse(stream_));
    launching_ = std::move(task);
    return communicator_.Launch(launching_->transfer, launching_->staging->flat(), stream_);
  }

  // Called once NCCL has put the collective's kernel on the stream.
  absl::Status EndLaunch() {
    GRADSYNC_RETURN_IF_ERROR(launching_->staging->EndUse(stream_));
    if (spare_events_.empty()) {
      GRADSYNC_ASSIGN_OR_RETURN(CudaEvent event, cuda().CreateEvent());
      spare_events_.push_back(event);
    }
    GRADSYNC_RETURN_IF_ERROR(cuda().RecordEvent(spare_events_.back(), stream_));
    running_.push_back({std::move(launching_), spare_events_.back()});
    spare_events_.pop_back();
    monitor->Update([&] { running_.back().task->launched = true; });
    return absl::OkStatus();
  }

  absl::Status RetireCompletedTasks() {
    while (!running_.empty()) {
      GRADSYNC_ASSIGN_OR_RETURN(const bool complete, cuda().IsComplete(running_.front().done));
      if (!complete) break;
      monitor->Update([&] { running_.front().task->completed = true; });
      spare_events_.push_back(running_.front().done);
      running_.pop_front();
      last_progress_ = Clock::now();
    }
    return absl::OkStatus();
  }

  // Checks on the tasks in flight. This asks NCCL for errors as well as querying the events,
  // because after a network failure a kernel can hang and never complete its event.
  absl::Status Watch() {
    const absl::StatusOr<bool> ready = communicator_.Poll();
    GRADSYNC_RETURN_IF_ERROR(RetireCompletedTasks());
    // Ignore NCCL's error if all tasks are complete: a peer is then free to exit.
    if (!IsBusy()) return absl::OkStatus();
    GRADSYNC_RETURN_IF_ERROR(ready.status());
    if (*ready && launching_ != nullptr) GRADSYNC_RETURN_IF_ERROR(EndLaunch());
    if (Clock::now() < last_progress_ + timeout_) return absl::OkStatus();
    return absl::DeadlineExceededError(
        absl::StrFormat("an NCCL collective did not complete in %d ms", timeout_.count()));
  }

  // Fails once shutdown has waited for kShutdownGrace. Peers may never start a task that is still
  // running here. But if they have started it, a short wait lets it complete instead of failing
  // them.
  absl::Status CheckShutdownGrace() {
    if (!grace_began_.has_value()) grace_began_ = Clock::now();
    if (Clock::now() < *grace_began_ + kShutdownGrace) return absl::OkStatus();
    return absl::CancelledError("the transport was destroyed with transfers in flight");
  }

  void Abort() {
    communicator_.Abort();
    // The kernel of a half-finished launch may already be on the stream. Record that use, so that
    // the flat array is not released before the kernel ends.
    if (launching_ != nullptr) launching_->staging->EndUse(stream_).IgnoreError();
  }

  absl::Status ReleaseResources() {
    if (stream_ == nullptr) return absl::OkStatus();
    for (const Running& running : running_) spare_events_.push_back(running.done);
    for (CudaEvent event : spare_events_) GRADSYNC_RETURN_IF_ERROR(cuda().DestroyEvent(event));
    return cuda().DestroyStream(stream_);
  }

  const std::shared_ptr<Device> device_;
  const std::chrono::milliseconds timeout_;
  Communicator communicator_;
  Stream stream_ = nullptr;
  std::shared_ptr<NcclTask> launching_;  // The task whose kernel is not yet on the stream.
  std::deque<Running> running_;
  std::vector<CudaEvent> spare_events_;
  bool is_awaited_ = false;  // The caller waits for the oldest of `running_`.
  Clock::time_point launch_began_;
  Clock::time_point last_progress_;
  std::optional<Clock::time_point> grace_began_;
};

absl::StatusOr<std::unique_ptr<NcclWorkerThread>> NcclWorkerThread::Connect(
    const TransportOptions& options, std::shared_ptr<Monitor> monitor,
    std::shared_ptr<Device> device, const NcclApi& nccl) {
  const auto shared =
      std::make_shared<Shared>(options, std::move(monitor), std::move(device), nccl);
  std::unique_ptr<NcclWorkerThread> worker(new NcclWorkerThread(shared));
  GRADSYNC_ASSIGN_OR_RETURN(worker->thread_,
                            StartThread("gradsync-nccl", [shared] { shared->Run(); }));
  std::string introduction;
  GRADSYNC_RETURN_IF_ERROR(shared->monitor->AwaitPolling([&] {
    shared->monitor->AssumeHeld();
    introduction = shared->introduction.value_or("");
    return shared->introduction.has_value();
  }));
  GRADSYNC_ASSIGN_OR_RETURN(std::vector<std::string> introductions,
                            Exchange(options, *shared->monitor, std::move(introduction)));
  shared->monitor->Update([&] {
    shared->monitor->AssumeHeld();
    shared->introductions = std::move(introductions);
  });
  GRADSYNC_RETURN_IF_ERROR(shared->monitor->AwaitPolling([&] {
    shared->monitor->AssumeHeld();
    return shared->connected;
  }));
  return worker;
}

NcclWorkerThread::NcclWorkerThread(std::shared_ptr<Shared> shared)
    : shared_(std::move(shared)), exited_(shared_->exited.get_future()) {}

NcclWorkerThread::~NcclWorkerThread() {
  shared_->monitor->StopReporting();
  if (!thread_.joinable()) return;
  shared_->monitor->Update([&] {
    shared_->monitor->AssumeHeld();
    shared_->closing = true;
  });
  if (exited_.wait_for(kAbandonAfter) == std::future_status::ready) {
    thread_.join();
  } else {
    thread_.detach();
  }
}

void NcclWorkerThread::Submit(std::shared_ptr<NcclTask> task) {
  shared_->monitor->Update([&] {
    shared_->monitor->AssumeHeld();
    shared_->queued.push_back(std::move(task));
  });
}

absl::Status NcclWorkerThread::AwaitLaunch(const NcclTask& task) {
  return shared_->monitor->AwaitPolling([&] { return task.launched; });
}

absl::Status NcclWorkerThread::AwaitCompletion(NcclTask& task) {
  shared_->monitor->Update([&] { task.awaited = true; });
  return shared_->monitor->AwaitPolling([&] { return task.completed; });
}

}  // namespace gradsync::internal
