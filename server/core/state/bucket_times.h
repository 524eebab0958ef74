// When each bucket of a parameter set was ready to launch in the last step, summarised over the
// ranks. Only operators see these times.
#ifndef GRADSYNC_SERVER_CORE_STATE_BUCKET_TIMES_H_
#define GRADSYNC_SERVER_CORE_STATE_BUCKET_TIMES_H_

#include <cstdint>
#include <span>
#include <vector>

#include "gradsync/v1/admin.pb.h"

namespace gradsync::server {

class BucketTimes {
 public:
  // Adds one rank's `SetReport.bucket_ready_us` to the step that is under way.
  void Add(std::uint32_t rank, std::span<const std::uint64_t> ready_us);
  // Ends the step that is under way, which used the plan numbered `plan_version`.
  void Close(std::uint64_t plan_version);
  // Fills in each `status.buckets[].ready`. Does nothing if the plan has changed since the step.
  void Describe(v1::SetStatus& status) const;

 private:
  struct Spread {
    std::uint64_t earliest_us = UINT64_MAX;
    std::uint64_t latest_us = 0;
    double total_us = 0;
    std::uint32_t latest_rank = 0;
    std::uint32_t ranks = 0;
  };

  std::vector<Spread> open_;    // By bucket, for the step that is under way.
  std::vector<Spread> closed_;  // By bucket, for the last complete step.
  std::uint64_t plan_version_ = 0;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_BUCKET_TIMES_H_
