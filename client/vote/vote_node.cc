#include "client/vote/vote_node.h"

#include <sched.h>

#include <algorithm>

#include "common/protocol.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

using std::chrono::milliseconds;

// How soon a rank that has nothing pending sees a new connection, a lost peer or a stop.
constexpr milliseconds kIdleInterval{100};
// A waiting thread polls for this long before it sleeps, because waking an idle CPU takes longer
// than a vote on one host.
constexpr std::chrono::microseconds kSpinTime{200};
constexpr std::chrono::seconds kLongestWaitForPending{3};
constexpr std::chrono::seconds kLongestWaitToWrite{1};

}  // namespace

absl::StatusOr<std::unique_ptr<VoteNode>> VoteNode::Start(const VoteOptions& options,
                                                          VoteListener& listener) {
  GRADSYNC_ASSIGN_OR_RETURN(auto links, Links::Open(options.rank, options.world_size,
                                                    options.one_node || options.world_size == 1));
  std::unique_ptr<VoteNode> node(new VoteNode(options, std::move(links), listener));
  node->background_ = std::thread(&VoteNode::BackgroundLoop, node.get());
  return node;
}

bool VoteNode::NeedsPolling() const { return router_.has_pending() || links_->has_unsent(); }

void VoteNode::Notify() {
  if (!links_->wanted().empty()) address_wanted_.NotifyAll();
  if (!is_polling_ && waiters_ == 0 && NeedsPolling()) work_arrived_.NotifyOne();
}

std::uint64_t VoteNode::Cast(v1::Operation operation) {
  const MutexLock lock(mutex_);
  const bool is_awaited = IsAwaited(operation);
  const std::uint64_t request = router_.Cast(std::move(operation));
  if (!is_awaited) {
    // Other members may be waiting for this rank to pass on the ballots that have already come.
    if (!is_polling_) Poll({}, /*spins=*/false);
    Notify();
  } else if (!links_->wanted().empty()) {
    address_wanted_.NotifyAll();
  }
  return request;
}

void VoteNode::Poll(milliseconds timeout, bool spins) {
  is_polling_ = true;
  std::vector<int> ready;
  {
    const MutexUnlock unlock(mutex_);
    for (const auto end = Clock::now() + kSpinTime; spins && Clock::now() < end; sched_yield()) {
      ready = links_->Wait({});
      if (!ready.empty()) break;
    }
    if (ready.empty()) ready = links_->Wait(timeout);
  }
  is_polling_ = false;
  router_.Serve(ready);
  if (!links_->wanted().empty()) address_wanted_.NotifyAll();
  polled_.NotifyAll();
}

bool VoteNode::ServeUntil(Clock::time_point deadline, absl::FunctionRef<bool()> is_done) {
  ++waiters_;
  bool has_succeeded = is_done();
  for (; !has_succeeded && Clock::now() < deadline; has_succeeded = is_done()) {
    if (is_polling_) {
      polled_.WaitUntil(mutex_, deadline);
    } else {
      const auto left = std::chrono::ceil<milliseconds>(deadline - Clock::now());
      Poll(std::clamp(left, milliseconds(0), kIdleInterval), /*spins=*/true);
    }
  }
  --waiters_;
  Notify();
  return has_succeeded;
}

bool VoteNode::Await(std::uint32_t handle, milliseconds timeout,
                     absl::FunctionRef<bool(VoteRouter&)> is_done) {
  const MutexLock lock(mutex_);
  awaited_group_ = handle;
  const bool has_ended = ServeUntil(Clock::now() + timeout, [&] {
    mutex_.AssumeHeld();
    if (is_aborted_ || is_done(router_)) return true;
    router_.ReportAnyRefusal(handle);
    return false;
  });
  if (has_ended) awaited_group_.reset();
  return has_ended && !is_aborted_;
}

std::optional<std::uint32_t> VoteNode::awaited_group() const {
  const MutexLock lock(mutex_);
  return awaited_group_;
}

std::vector<std::uint32_t> VoteNode::AwaitWantedAddresses() {
  const MutexLock lock(mutex_);
  while (!is_closed_ && links_->wanted().empty()) address_wanted_.Wait(mutex_);
  if (is_closed_) return {};
  return {links_->wanted().begin(), links_->wanted().end()};
}

void VoteNode::BackgroundLoop() {
  const MutexLock lock(mutex_);
  const auto is_needed = [&] {
    mutex_.AssumeHeld();
    return is_closed_ || (!is_polling_ && waiters_ == 0 && NeedsPolling());
  };
  while (true) {
    const bool has_work = work_arrived_.WaitFor(mutex_, kIdleInterval, is_needed);
    if (is_closed_) return;
    if (!is_polling_) Poll(has_work ? kIdleInterval : milliseconds(0), /*spins=*/false);
  }
}

void VoteNode::Abort() {
  const MutexLock lock(mutex_);
  is_aborted_ = true;
  links_->Wake();
  polled_.NotifyAll();
}

void VoteNode::Close(bool finished) {
  {
    const MutexLock lock(mutex_);
    if (is_closed_) return;
    ServeUntil(Clock::now() + kLongestWaitForPending, [&] {
      mutex_.AssumeHeld();
      return !finished || !router_.has_pending();
    });
    v1::Frame frame;
    frame.mutable_farewell()->set_finished(finished);
    links_->SendToAll(EncodeFrame(frame));
    ServeUntil(Clock::now() + kLongestWaitToWrite, [&] { return !links_->has_unsent(); });
    is_closed_ = is_aborted_ = true;
    links_->Close();
    work_arrived_.NotifyOne();
    address_wanted_.NotifyAll();
    polled_.NotifyAll();
  }
  background_.join();
}

}  // namespace gradsync::internal
