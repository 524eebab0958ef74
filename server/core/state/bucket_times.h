// When each bucket of a parameter set was ready to launch in one step, summarised over the
// ranks. Only operators see these times.
#ifndef GRADSYNC_SERVER_CORE_STATE_BUCKET_TIMES_H_
#define GRADSYNC_SERVER_CORE_STATE_BUCKET_TIMES_H_

#include <cstdint>
#include <vector>

#include "gradsync/v1/admin.pb.h"
#include "gradsync/v1/operation.pb.h"

namespace gradsync::server {

class BucketTimes {
 public:
  // Adds one rank's `SetReport.bucket_ready_us`.
  void Add(std::uint32_t rank, const v1::SetReport& report);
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

  std::vector<Spread> spreads_;  // By bucket.
  std::uint64_t plan_version_ = 0;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_BUCKET_TIMES_H_
