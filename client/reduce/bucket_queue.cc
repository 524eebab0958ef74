#include "client/reduce/bucket_queue.h"

#include <cstdint>
#include <limits>

namespace gradsync::internal {

BucketQueue::BucketQueue(const v1::Plan& plan, std::size_t parameter_count)
    : position_of_(parameter_count, std::numeric_limits<std::size_t>::max()) {
  for (const v1::Bucket& bucket : plan.buckets()) {
    if (bucket.launch() == v1::LAUNCH_DEFERRED) break;
    for (const std::uint32_t parameter : bucket.parameters()) {
      position_of_[parameter] = buckets_.size();
    }
    buckets_.push_back({bucket.launch() == v1::LAUNCH_EAGER, bucket.parameters_size()});
  }
}

void BucketQueue::Arrive(std::size_t parameter, Progress now) {
  if (position_of_[parameter] >= buckets_.size()) return;
  Bucket& bucket = buckets_[position_of_[parameter]];
  if (++bucket.arrived < bucket.size) return;
  bucket.ready_time = Time::clock::now();
  bucket.ready_at = now;
}

std::optional<Progress> BucketQueue::ReadyAt(std::size_t position) const {
  const Bucket& bucket = buckets_[position];
  return bucket.is_ready() ? std::optional(bucket.ready_at) : std::nullopt;
}

void BucketQueue::ForgetArrivals() {
  for (Bucket& bucket : buckets_) bucket.arrived = 0;
}

std::vector<BucketQueue::Time> BucketQueue::ReadyTimes(Time backward_ended) const {
  std::vector<Time> times;
  times.reserve(buckets_.size());
  for (const Bucket& bucket : buckets_) {
    times.push_back(bucket.is_ready() ? bucket.ready_time : backward_ended);
  }
  return times;
}

}  // namespace gradsync::internal
