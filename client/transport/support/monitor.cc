#include "client/transport/support/monitor.h"

#include <pthread.h>

#include <csignal>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"

namespace gradsync::internal {

Monitor::Monitor(const TransportOptions& options)
    : poll_(options.poll), on_failure_(options.on_failure) {}

absl::Status Monitor::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

bool Monitor::Record(absl::Status cause) {
  const std::lock_guard lock(mutex_);
  if (!status_.ok()) return false;
  status_ = cause.ok() ? absl::AbortedError("the transport was aborted") : std::move(cause);
  return true;
}

absl::Status Monitor::Abort(absl::Status cause) {
  if (Record(std::move(cause))) changed_.notify_all();
  return status();
}

absl::Status Monitor::Fail(absl::Status cause) {
  const std::lock_guard lock(report_mutex_);
  if (Record(std::move(cause))) {
    if (on_failure_) on_failure_(status());
    changed_.notify_all();
  }
  return status();
}

void Monitor::StopReporting() {
  const std::lock_guard lock(report_mutex_);
  on_failure_ = nullptr;
}

void Monitor::Update(absl::FunctionRef<void()> change) {
  {
    const std::lock_guard lock(mutex_);
    change();
  }
  changed_.notify_all();
}

absl::Status Monitor::Poll() {
  absl::Status polled = poll_ ? poll_() : absl::OkStatus();
  return polled.ok() ? status() : Abort(std::move(polled));
}

absl::Status Monitor::AwaitPolling(absl::FunctionRef<bool()> condition,
                                   absl::FunctionRef<void()> on_poll) {
  while (true) {
    {
      std::unique_lock lock(mutex_);
      if (changed_.wait_for(lock, kTransportPollInterval,
                            [&] { return !status_.ok() || condition(); })) {
        return status_;
      }
    }
    Poll().IgnoreError();
    on_poll();
  }
}

absl::Status Monitor::Await(absl::FunctionRef<bool()> condition, Clock::duration limit) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, limit, [&] { return !status_.ok() || condition(); });
  return status_;
}

absl::Status Monitor::Pause(Clock::duration duration) {
  return Await([] { return false; }, duration);
}

absl::StatusOr<std::thread> StartThread(const char* name, std::function<void()> body) {
  sigset_t asynchronous;
  sigfillset(&asynchronous);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS, SIGABRT}) {
    sigdelset(&asynchronous, fault);
  }
  sigset_t original;
  pthread_sigmask(SIG_BLOCK, &asynchronous, &original);
  const absl::Cleanup restore = [&] { pthread_sigmask(SIG_SETMASK, &original, nullptr); };
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(absl::StrCat("cannot start a thread: ", error.what()));
  }
}

}  // namespace gradsync::internal
