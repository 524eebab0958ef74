// A transport's first failure, and the waits that it ends.
#ifndef GRADSYNC_CLIENT_TRANSPORT_MONITOR_H_
#define GRADSYNC_CLIENT_TRANSPORT_MONITOR_H_

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

using Clock = std::chrono::steady_clock;

inline constexpr std::chrono::milliseconds kTransportPollInterval{50};

// Shared by a transport and its thread, which may outlive it. Its lock also guards the state that
// the two share: change that in Update(), and read it there or in a wait's condition. Thread-safe.
class Monitor {
 public:
  explicit Monitor(const TransportOptions& options);

  // OK, or the first failure.
  [[nodiscard]] absl::Status status() const;

  // Both record `cause` unless there is an earlier failure, and return the one that stands. Fail()
  // is for the transport's own failures, which it reports to `on_failure`.
  absl::Status Abort(absl::Status cause);
  absl::Status Fail(absl::Status cause);

  // For the transport's destruction: `on_failure` is neither running nor called afterwards.
  void StopReporting();

  // Runs `change` under the lock, and has waiters look again.
  void Update(absl::FunctionRef<void()> change);

  // For the transport's caller: calls `poll`, and returns status().
  absl::Status Poll();

  // For the transport's caller: waits for `condition` or a failure, and returns status(). About
  // every 50 ms it calls `poll` and then `on_poll`, with no lock held.
  absl::Status AwaitPolling(
      absl::FunctionRef<bool()> condition, absl::FunctionRef<void()> on_poll = [] {});

  // For the transport's own thread: waits for `condition`, a failure or the end of `limit`, and
  // returns status().
  absl::Status Await(absl::FunctionRef<bool()> condition,
                     Clock::duration limit = std::chrono::hours(24));

  // Await() with nothing to wait for.
  absl::Status Pause(Clock::duration duration);

 private:
  bool Record(absl::Status cause);

  const std::function<absl::Status()> poll_;

  std::mutex report_mutex_;  // Taken before `mutex_`.
  std::function<void(const absl::Status&)> on_failure_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  absl::Status status_;
};

// Starts a thread that blocks asynchronous signals, as do the threads that it starts. That leaves
// signals to the application's threads, and makes a write to a closed socket fail without SIGPIPE.
absl::StatusOr<std::thread> StartThread(const char* name, std::function<void()> body);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_MONITOR_H_
