#include "client/transport/support/monitor.h"

#include <utility>

namespace gradsync::internal {

Monitor::Monitor(const TransportOptions& options)
    : poll_(options.poll), on_failure_(options.on_failure) {}

absl::Status Monitor::status() const {
  const MutexLock lock(mutex_);
  return status_;
}

bool Monitor::Record(absl::Status cause) {
  const MutexLock lock(mutex_);
  if (!status_.ok()) return false;
  status_ = cause.ok() ? absl::AbortedError("the transport was aborted") : std::move(cause);
  return true;
}

absl::Status Monitor::Abort(absl::Status cause) {
  if (Record(std::move(cause))) changed_.NotifyAll();
  return status();
}

absl::Status Monitor::Fail(absl::Status cause) {
  const MutexLock lock(report_mutex_);
  if (Record(std::move(cause))) {
    if (on_failure_) on_failure_(status());
    changed_.NotifyAll();
  }
  return status();
}

void Monitor::StopReporting() {
  const MutexLock lock(report_mutex_);
  on_failure_ = nullptr;
}

void Monitor::Update(absl::FunctionRef<void()> change) {
  {
    const MutexLock lock(mutex_);
    change();
  }
  changed_.NotifyAll();
}

absl::Status Monitor::Poll() {
  absl::Status polled = poll_ ? poll_() : absl::OkStatus();
  return polled.ok() ? status() : Abort(std::move(polled));
}

absl::Status Monitor::AwaitPolling(absl::FunctionRef<bool()> condition,
                                   absl::FunctionRef<void()> on_poll) {
  while (true) {
    {
      const MutexLock lock(mutex_);
      if (changed_.WaitFor(mutex_, kTransportPollInterval, [&] {
            mutex_.AssumeHeld();
            return !status_.ok() || condition();
          })) {
        return status_;
      }
    }
    Poll().IgnoreError();
    on_poll();
  }
}

absl::Status Monitor::Await(absl::FunctionRef<bool()> condition, Clock::duration limit) {
  const MutexLock lock(mutex_);
  changed_.WaitFor(mutex_, limit, [&] {
    mutex_.AssumeHeld();
    return !status_.ok() || condition();
  });
  return status_;
}

absl::Status Monitor::Pause(Clock::duration duration) {
  return Await([] { return false; }, duration);
}

}  // namespace gradsync::internal
