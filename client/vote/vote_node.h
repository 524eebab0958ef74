// Lets the threads of a rank use its VoteRouter, and wait for it.
#ifndef GRADSYNC_CLIENT_VOTE_VOTE_NODE_H_
#define GRADSYNC_CLIENT_VOTE_VOTE_NODE_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/vote/router.h"
#include "common/mutex.h"

namespace gradsync::internal {

// A thread that waits for an answer reads the sockets itself, which saves waking a second thread. A
// background thread reads them while operations are pending that no thread waits for, and otherwise
// only now and then. Thread-safe.
class VoteNode {
 public:
  // `listener` must outlive the node, and is called under its lock.
  static absl::StatusOr<std::unique_ptr<VoteNode>> Start(const VoteOptions& options,
                                                         VoteListener& listener);
  ~VoteNode() { Close(/*finished=*/false); }

  // This rank's encoded `VoteAddress`.
  [[nodiscard]] std::string address() const { return links_->address(); }

  // Calls `use` with the router, under the lock, and returns its result.
  template <typename Use>
  auto With(Use use) {
    const Access access(*this);
    mutex_.AssumeHeld();
    return use(router_);
  }

  // VoteRouter::Cast(). If the operation is awaited, the caller must call Await() soon.
  std::uint64_t Cast(v1::Operation operation);

  // Waits in the group `handle` until `is_done` is true, which runs under the lock. Returns false
  // if `timeout` passes first, or the node has been aborted.
  bool Await(std::uint32_t handle, std::chrono::milliseconds timeout,
             absl::FunctionRef<bool(VoteRouter&)> is_done);
  // The group of any Await() that is under way, or has timed out and is about to be repeated.
  [[nodiscard]] std::optional<std::uint32_t> awaited_group() const;

  // Blocks until the addresses of some ranks are needed, and returns those ranks. Returns none once
  // the node has been closed.
  std::vector<std::uint32_t> AwaitWantedAddresses();

  // Ends all waits, now and later. The node still passes on the other ranks' votes.
  void Abort();
  // Says farewell to the neighbours, and joins the thread. If the rank has `finished` normally, it
  // first waits briefly for its pending operations, whose votes may have to pass through it.
  void Close(bool finished);

 private:
  using Clock = std::chrono::steady_clock;

  // Holds the lock, and afterwards wakes the threads that may have something to do.
  class Access {
   public:
    explicit Access(VoteNode& node) ABSL_NO_THREAD_SAFETY_ANALYSIS : node_(node) {
      node_.mutex_.Lock();
    }
    ~Access() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      node_.Notify();
      node_.mutex_.Unlock();
    }
    Access(const Access&) = delete;
    Access& operator=(const Access&) = delete;

   private:
    VoteNode& node_;
  };

  VoteNode(const VoteOptions& options, std::unique_ptr<Links> links, VoteListener& listener)
      : links_(std::move(links)), router_(options, *links_, listener) {}

  void BackgroundLoop();
  // Serves the sockets, or lets the thread that is doing so work, until `is_done` or `deadline`.
  bool ServeUntil(Clock::time_point deadline, absl::FunctionRef<bool()> is_done)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Waits for the sockets once, without the lock, and serves them. No other thread may be polling.
  void Poll(std::chrono::milliseconds timeout, bool spins) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  [[nodiscard]] bool NeedsPolling() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Notify() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable Mutex mutex_;
  ConditionVariable polled_;            // Wakes the threads that wait while another polls.
  ConditionVariable work_arrived_;      // Wakes the background thread.
  ConditionVariable address_wanted_;    // Wakes AwaitWantedAddresses().
  const std::unique_ptr<Links> links_;  // Only Wait() and Wake() are called without the lock.
  VoteRouter router_ ABSL_GUARDED_BY(mutex_);
  std::optional<std::uint32_t> awaited_group_ ABSL_GUARDED_BY(mutex_);
  int waiters_ ABSL_GUARDED_BY(mutex_) = 0;
  bool is_polling_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_aborted_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread background_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_VOTE_VOTE_NODE_H_
