// When a set's buckets were ready in its last step, over all ranks.
#ifndef GRADSYNC_SERVER_CORE_STATE_BUCKET_TIMES_H_
#define GRADSYNC_SERVER_CORE_STATE_BUCKET_TIMES_H_

#include <cstdint>
#include <span>
#include <vector>

#include "gradsync/v1/admin.pb.h"

namespace gradsync::server {

class BucketTimes {
 public:
  // One rank's `bucket_ready_us` for the open step.
  void Add(std::uint32_t rank, std::span<const std::uint64_t> ready_us);
  // Ends that step, which followed this plan.
  void Close(std::uint64_t plan_version);
  // Fills in each `status.buckets[].ready`, if `status` has the same plan.
  void Describe(v1::SetStatus& status) const;

 private:
  struct Spread {
    std::uint64_t earliest_us = UINT64_MAX;
    std::uint64_t latest_us = 0;
    double total_us = 0;
    std::uint32_t latest_rank = 0;
    std::uint32_t ranks = 0;
  };

  std::vector<Spread> open_;
  std::vector<Spread> closed_;
  std::uint64_t plan_version_ = 0;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_BUCKET_TIMES_H_
