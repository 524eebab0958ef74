// How a bucket travels to the other members. TransportCarrier packs it and hands it to a
// transport. HookCarrier hands it to the script's communication hook.
#ifndef GRADSYNC_CLIENT_REDUCE_BUCKET_CARRIER_H_
#define GRADSYNC_CLIENT_REDUCE_BUCKET_CARRIER_H_

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/reduce/gradient.h"
#include "gradsync/v1/model.pb.h"

namespace gradsync::internal {

// What this rank puts into a bucket.
struct BucketSources {
  GradientLocator locate;
  std::span<const Stream> producers;  // The CUDA streams that computed the gradients.
  bool is_zeros = false;              // `locate` gives NoMemory() for every parameter.
};

// The Reducer decides when each eager or held bucket is launched, and a carrier carries that out.
// What follows the verdict differs between carriers, and so is not part of this interface.
class BucketCarrier {
 public:
  virtual ~BucketCarrier() = default;

  [[nodiscard]] virtual const v1::Plan& plan() const = 0;

  // Whether the current backward may launch buckets before it ends.
  virtual absl::StatusOr<bool> CanOverlap() = 0;

  // Starts reducing the whole bucket at `position` in the carrier's plan.
  virtual absl::Status Launch(std::size_t position, const BucketSources& sources) = 0;

  // Whether the launched buckets may still start collectives, and a wait until they cannot. Other
  // communication that follows then comes after theirs on every rank.
  virtual absl::StatusOr<bool> IsBusy() = 0;
  virtual absl::Status AwaitIdle() = 0;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_BUCKET_CARRIER_H_
