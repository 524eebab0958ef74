#include "server/core/state/bucket_times.h"

#include <algorithm>
#include <cstddef>
#include <span>

#include "common/as_span.h"
#include "server/core/state/timeline.h"

namespace gradsync::server {

void BucketTimes::Add(std::uint32_t rank, const v1::SetReport& report) {
  const std::span<const std::uint64_t> ready_us = AsSpan(report.bucket_ready_us());
  plan_version_ = report.plan_version();
  if (spreads_.size() < ready_us.size()) spreads_.resize(ready_us.size());
  for (std::size_t bucket = 0; bucket < ready_us.size(); ++bucket) {
    Spread& spread = spreads_[bucket];
    const std::uint64_t ready = ready_us[bucket];
    spread.earliest_us = std::min(spread.earliest_us, ready);
    if (ready >= spread.latest_us) {
      spread.latest_us = ready;
      spread.latest_rank = rank;
    }
    spread.total_us += static_cast<double>(ready);
    ++spread.ranks;
  }
}

void BucketTimes::Describe(v1::SetStatus& status) const {
  if (status.plan_version() != plan_version_) return;
  for (int bucket = 0; bucket < status.buckets_size() && bucket < std::ssize(spreads_); ++bucket) {
    const Spread& spread = spreads_[bucket];
    v1::Readiness& ready = *status.mutable_buckets(bucket)->mutable_ready();
    ready.set_earliest_us(ClampMicroseconds(static_cast<double>(spread.earliest_us)));
    ready.set_mean_us(ClampMicroseconds(spread.total_us / spread.ranks));
    ready.set_latest_us(ClampMicroseconds(static_cast<double>(spread.latest_us)));
    ready.set_latest_rank(spread.latest_rank);
  }
}

}  // namespace gradsync::server
