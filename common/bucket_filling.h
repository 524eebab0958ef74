// The rule by which gradients are grouped into buckets. The coordinator's planner and the planner
// of a communication hook's buckets both use it, each with its own order and size limits.
#ifndef GRADSYNC_COMMON_BUCKET_FILLING_H_
#define GRADSYNC_COMMON_BUCKET_FILLING_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/v1/model.pb.h"

namespace gradsync {

// One gradient that needs a bucket.
struct BucketItem {
  std::uint32_t parameter;
  v1::DataType dtype;
  std::uint64_t bytes;
};

// How many buckets had closed when a size limit is asked for.
struct ClosedBuckets {
  std::size_t of_dtype;
  std::size_t in_all;
};

// Adds each item, in order, to the open bucket of its dtype. A bucket closes once it holds at least
// `limit(ClosedBuckets)` bytes. Returns each bucket's parameters: the closed buckets in the order
// of closing, and then the open ones in the order in which their dtypes first appeared.
template <typename Limit>
std::vector<std::vector<std::uint32_t>> FillBuckets(std::span<const BucketItem> items,
                                                    const Limit& limit) {
  struct OpenBucket {
    v1::DataType dtype;
    std::vector<std::uint32_t> parameters = {};
    std::uint64_t bytes = 0;
    std::size_t closed_before = 0;
  };
  std::vector<OpenBucket> open;
  std::vector<std::vector<std::uint32_t>> buckets;
  for (const BucketItem& item : items) {
    auto bucket = std::ranges::find(open, item.dtype, &OpenBucket::dtype);
    if (bucket == open.end()) bucket = open.insert(bucket, {item.dtype});
    bucket->parameters.push_back(item.parameter);
    bucket->bytes += item.bytes;
    if (bucket->bytes < limit(ClosedBuckets{bucket->closed_before, buckets.size()})) continue;
    buckets.push_back(std::exchange(bucket->parameters, {}));
    bucket->bytes = 0;
    ++bucket->closed_before;
  }
  for (OpenBucket& bucket : open) {
    if (!bucket.parameters.empty()) buckets.push_back(std::move(bucket.parameters));
  }
  return buckets;
}

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_BUCKET_FILLING_H_
