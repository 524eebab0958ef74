// Records a transport's first failure, and provides waits that end as soon as there is one.
#ifndef GRADSYNC_CLIENT_TRANSPORT_SUPPORT_MONITOR_H_
#define GRADSYNC_CLIENT_TRANSPORT_SUPPORT_MONITOR_H_

#include <chrono>
#include <functional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "client/transport/transport.h"
#include "common/mutex.h"

namespace gradsync::internal {

using Clock = std::chrono::steady_clock;

// How often a blocked caller runs TransportOptions::poll and checks that its peers are alive.
inline constexpr std::chrono::milliseconds kTransportPollInterval{50};

// A mutex and condition variable with a sticky error. Thread-safe.
//
// A transport shares its monitor with its worker thread, which may outlive the transport. The
// monitor's lock also guards whatever state those two share: change such state inside Update(), and
// read it inside Update() or in the condition of a wait.
class Monitor {
 public:
  explicit Monitor(const TransportOptions& options);

  // For annotations only. Mark shared state with ABSL_GUARDED_BY(monitor->mutex()), and call
  // AssumeHeld() at the start of each function that is passed to Update() or as a condition.
  [[nodiscard]] const Mutex& mutex() const ABSL_LOCK_RETURNED(mutex_) { return mutex_; }
  void AssumeHeld() const ABSL_ASSERT_EXCLUSIVE_LOCK(mutex_) {}

  // Returns OK, or the first failure.
  [[nodiscard]] absl::Status status() const;

  // Both record `cause` unless an earlier failure is recorded, wake all waiters, and return the
  // first failure. Abort() is for a cause that came from the transport's user. Fail() is for the
  // transport's own errors, and also calls TransportOptions::on_failure if `cause` is the first.
  absl::Status Abort(absl::Status cause);
  absl::Status Fail(absl::Status cause);

  // Ensures that `on_failure` is not running on return, and is never called again. A transport
  // calls this when it is being destroyed.
  void StopReporting();

  // Runs `change` under the lock, and then wakes all waiters to test their conditions again.
  void Update(absl::FunctionRef<void()> change);

  // Calls TransportOptions::poll, aborts with its error if it gives one, and returns status(). Only
  // for the thread that called into the transport.
  absl::Status Poll();

  // Waits until `condition` holds or a failure is recorded, and returns status(). `condition` runs
  // under the lock. After each kTransportPollInterval of waiting, this calls Poll() and then
  // `on_poll`, with no lock held. Only for the thread that called into the transport.
  absl::Status AwaitPolling(
      absl::FunctionRef<bool()> condition, absl::FunctionRef<void()> on_poll = [] {});

  // Waits until `condition` holds, a failure is recorded or `limit` has passed, and returns
  // status(). So OK does not imply that `condition` holds. `condition` runs under the lock. This
  // does not poll, and is meant for the transport's worker thread.
  absl::Status Await(absl::FunctionRef<bool()> condition,
                     Clock::duration limit = std::chrono::hours(24));

  // Sleeps for `duration` or until a failure is recorded, and returns status().
  absl::Status Pause(Clock::duration duration);

 private:
  // Stores `cause` if it is the first failure, and returns whether it was.
  bool Record(absl::Status cause);

  const std::function<absl::Status()> poll_;

  Mutex report_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);  // Held while `on_failure_` runs.
  std::function<void(const absl::Status&)> on_failure_ ABSL_GUARDED_BY(report_mutex_);

  mutable Mutex mutex_;
  ConditionVariable changed_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_SUPPORT_MONITOR_H_
