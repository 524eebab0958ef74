// Makes all members launch all work on one of the script's process groups in one order: the buckets
// of every parameter set that uses the group, and the script's own calls inside backward.
//
// Members that use different parameters fill their buckets at different times, so time cannot
// decide the order. Instead each backward follows a *schedule*, which all members derive alike from
// earlier verdicts. It lists buckets, each with the number of the script's collectives that come
// before it. A bucket never leaves sooner. And before a member makes its next call, it launches
// every bucket that is due, ready or not. A gradient that arrives after that is late, and is sent
// after the verdict. Buckets that are not in the schedule also wait for the verdict.
#ifndef GRADSYNC_CLIENT_REDUCE_LAUNCH_ORDER_H_
#define GRADSYNC_CLIENT_REDUCE_LAUNCH_ORDER_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/reduce/bucket_queue.h"
#include "client/reduce/launch_history.h"
#include "gradsync/v1/operation.pb.h"

namespace gradsync::internal {

// What LaunchOrder needs of a parameter set.
class OrderedSet {
 public:
  virtual ~OrderedSet() = default;

  [[nodiscard]] virtual const BucketQueue& queue() const = 0;
  // Whether the set's buckets travel over the script's process group. The same on all members.
  [[nodiscard]] virtual bool needs_order() const = 0;
  // Whether they may be launched before this step's report. The same on all members.
  virtual absl::StatusOr<bool> CanBeScheduled() = 0;

  // Whether this member wants to launch the queue's next bucket now.
  [[nodiscard]] virtual bool is_next_ready() const = 0;
  // Launches the queue's next bucket, with zeros for the gradients that have not arrived.
  virtual absl::Status LaunchNext() = 0;

  // A communication hook can start further collectives after LaunchNext() has returned. These test
  // for that, and wait until it no longer can.
  virtual absl::StatusOr<bool> IsBusy() = 0;
  virtual absl::Status AwaitIdle() = 0;
};

// The order is *open* from the start of a backward until its step is answered, or until the
// backward has ended without one. While it is closed, the script's calls do not concern it.
//
// Thread-safe, because autograd has a thread for each device. A set's LaunchNext() may call back,
// as a hook's collectives do. Those calls belong to the bucket, and are ignored.
class LaunchOrder {
 public:
  // The order does not keep `set` alive, and skips it once it is gone.
  void Add(std::uint32_t id, const std::shared_ptr<OrderedSet>& set);

  // Held by a set while it changes what its OrderedSet methods read.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> Lock() const {
    return std::unique_lock(mutex_);
  }

  // A backward begins. `expected` are the sets whose forward waits for a step. Only those have
  // buckets launched before a call of the script's, so members must agree on them if there is one.
  void BeginBackward(std::span<const std::uint32_t> expected);
  // Backward has shown that it steps this set.
  void Reach(std::uint32_t id);
  // Counts a gradient's arrival, and returns how far backward has come.
  Progress CountGradient();
  // Launches the buckets that are next in the schedule, due and ready.
  absl::Status LaunchReady();

  // Call this before each of the script's calls in the group, and then one of the next two.
  absl::Status LaunchDue();
  void CountCollective();
  void NoteSendOrReceive();

  // For people, and equal on members that have launched alike since the order was opened. Such as
  // "3 buckets of set 1". Empty if none has been launched.
  [[nodiscard]] std::string DescribeLaunches() const;

  // The backward ends in a step of these sets. Launches their remaining scheduled buckets. Calls
  // that come between this and the answer are gradsync's or a hook's, and are not counted.
  absl::Status LaunchRest(std::span<const std::uint32_t> stepping);
  // After LaunchRest(): fills in `launch_order`, and the `progress` of each report.
  void Report(v1::Step& step) const;
  // For a member that follows a step: repeats the launches in `Answer.launch_order`.
  absl::Status Repeat(const v1::Answer& answer);
  // Learns from the answer to a step, and closes the order.
  void EndStep(const v1::Answer& answer);

  // The backward has ended without a step. If it `raised`, members may have launched different
  // numbers of buckets, so the order stays open until the next step.
  void AbandonBackward(bool raised);

  // Takes no lock.
  [[nodiscard]] bool is_open() const { return is_open_; }

 private:
  struct Entry {
    std::uint32_t set;
    std::size_t position;
    Progress after;
  };

  [[nodiscard]] std::shared_ptr<OrderedSet> Find(std::uint32_t id) const;  // Null if it is gone.
  [[nodiscard]] bool NeedsOrder(std::uint32_t id) const;
  void Schedule(std::span<const std::uint32_t> ids);
  [[nodiscard]] bool IsExpected(std::uint32_t id) const;
  // The set of the schedule's next entry, after dropping entries that need no launch. Null if the
  // schedule has no more.
  std::shared_ptr<OrderedSet> Next();
  // Launches the schedule's next entry, or drops it if its set cannot be scheduled now.
  absl::Status LaunchNext(OrderedSet& set);
  [[nodiscard]] bool is_counting() const { return is_open_ && !is_launching_ && !has_ended_; }
  // The set that launched the last bucket, or null.
  [[nodiscard]] std::shared_ptr<OrderedSet> Last() const;
  absl::Status AwaitIdle();
  void Close();

  mutable std::recursive_mutex mutex_;
  std::map<std::uint32_t, std::weak_ptr<OrderedSet>> sets_;
  LaunchHistory history_;

  std::atomic<bool> is_open_ = false;
  bool is_launching_ = false;
  bool has_ended_ = false;  // LaunchRest() has run.
  bool was_interrupted_ = false;
  std::vector<std::uint32_t> expected_;
  std::vector<Entry> schedule_;          // What is still to launch, with the next entry last.
  std::vector<std::uint32_t> launches_;  // The set of each bucket that has been launched.
  Progress progress_;
  bool has_sent_or_received_ = false;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_LAUNCH_ORDER_H_
