// Tracks which of a plan's buckets are ready and which have been launched, however they travel.
// It moves no data.
#ifndef GRADSYNC_CLIENT_REDUCE_BUCKET_QUEUE_H_
#define GRADSYNC_CLIENT_REDUCE_BUCKET_QUEUE_H_

#include <chrono>
#include <cstddef>
#include <optional>
#include <vector>

#include "client/reduce/launch_history.h"
#include "gradsync/v1/model.pb.h"

namespace gradsync::internal {

// The queue holds the plan's eager and held buckets, which every rank launches in every step, in
// plan order. Deferred buckets are not in it, because the verdict decides about those.
class BucketQueue {
 public:
  using Time = std::chrono::steady_clock::time_point;

  BucketQueue() = default;
  // `plan` need not give each of the `parameter_count` parameters a bucket.
  BucketQueue(const v1::Plan& plan, std::size_t parameter_count);

  [[nodiscard]] std::size_t size() const { return buckets_.size(); }
  [[nodiscard]] bool is_eager(std::size_t position) const { return buckets_[position].is_eager; }

  // Counts the first arrival of a parameter's gradient in this backward, which has come to `now`.
  void Arrive(std::size_t parameter, Progress now = {});
  // How far backward had come when an eager bucket's last gradient arrived, if that has happened.
  [[nodiscard]] std::optional<Progress> ReadyAt(std::size_t position) const;

  // Starts the count of arrivals afresh. Launched buckets stay launched: if a backward raises,
  // they are still in flight, and the other ranks count on them.
  void ForgetArrivals();

  // How many buckets have been launched in this step. Also the position of the next to launch.
  [[nodiscard]] std::size_t launched() const { return launched_; }
  [[nodiscard]] bool IsLaunched(std::size_t parameter) const {
    return position_of_[parameter] < launched_;
  }
  [[nodiscard]] bool has_next() const { return launched_ < buckets_.size(); }
  // Whether the next bucket is eager and all its gradients have arrived.
  [[nodiscard]] bool next_is_ready() const { return has_next() && buckets_[launched_].is_ready(); }
  void CountLaunch() { ++launched_; }

  // The launched buckets have been finished or discarded, so the next step starts with the first.
  void EndStep() { launched_ = 0; }

  // When each bucket could be launched: at its last arrival, or else at `backward_ended`.
  [[nodiscard]] std::vector<Time> ReadyTimes(Time backward_ended) const;

 private:
  struct Bucket {
    [[nodiscard]] bool is_ready() const { return is_eager && arrived == size; }

    bool is_eager;
    int size;
    int arrived = 0;
    Time ready_time = {};
    Progress ready_at = {};
  };

  std::vector<Bucket> buckets_;
  // By parameter. A parameter in none of `buckets_` has a position beyond their end.
  std::vector<std::size_t> position_of_;
  std::size_t launched_ = 0;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_BUCKET_QUEUE_H_
