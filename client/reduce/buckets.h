#ifndef GRADSYNC_CLIENT_REDUCE_BUCKETS_H_
#define GRADSYNC_CLIENT_REDUCE_BUCKETS_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "client/observe/activity_tracker.h"
#include "client/observe/non_finite_tracker.h"
#include "client/reduce/group_transport.h"
#include "gradsync/v1/model.pb.h"

namespace gradsync::internal {

// A dense gradient's memory. Null data is packed as zeros and not unpacked.
struct GradientMemory {
  void* data = nullptr;
  Dims strides = {};  // Empty for row-major.
};

// One bucket's journey in a step.
struct BucketTrace {
  std::int64_t bytes = 0;
  Clock::time_point launched;
  std::optional<Clock::time_point> arrived;
};

// Where a bucket's gradients lie in its flat array when it is sent whole. Units are elements.
struct BucketLayout {
  struct Place {
    std::size_t parameter;
    std::int64_t offset;
    Dims strides;
  };

  std::int64_t count = 0;
  std::vector<Place> places;
};

// Carries out one plan: knows which buckets have left, and packs and unpacks them.
class Buckets {
 public:
  // Gives the memory to pack or unpack for a parameter's index.
  using Locate = std::function<const GradientMemory&(std::size_t)>;
  using Select = std::function<bool(std::size_t)>;

  // `wire` must outlive this. `alarms` are its, one for each parameter, or null.
  Buckets(GroupTransport& wire, NonFiniteFlags alarms, v1::Parameters parameters, v1::Plan plan,
          int group_size);

  // Between steps only.
  void Replan(v1::Plan plan);

  [[nodiscard]] const v1::Parameters& parameters() const { return parameters_; }
  [[nodiscard]] std::uint64_t plan_version() const { return plan_.version(); }

  NonFiniteTracker& watch() { return watch_; }

  // Of the eager and held buckets.
  [[nodiscard]] std::vector<BucketLayout> Layouts() const;

  // Has one of those buckets, which has not left, use `memory` as its flat array.
  void Lend(std::size_t position, FlatMemory memory);

  // How many eager and held buckets have left in this step.
  [[nodiscard]] std::size_t launched() const { return launched_; }
  [[nodiscard]] bool HasLeft(std::size_t parameter) const {
    return bucket_of_[parameter] < launched_;
  }

  // Forgets arrivals, but not which buckets have left.
  void BeginBackward();

  // Counts a parameter's first arrival in this backward.
  void Arrive(std::size_t parameter);

  // When each eager and held bucket could leave, given that backward ended at `end`.
  [[nodiscard]] std::vector<Clock::time_point> ReadyTimes(Clock::time_point end) const;

  // Launches, in order, the eager buckets whose gradients are in.
  absl::Status LaunchReady(const Locate& source, std::span<const Stream> producers);

  // Launches every eager and held bucket that has not left.
  absl::Status LaunchRest(const Locate& source, std::span<const Stream> producers);

  // Launches the bucket at `position`, for the first or second time, with the chosen parameters.
  absl::Status LaunchSome(std::size_t position, const Select& chosen, const Locate& source,
                          std::span<const Stream> producers);

  // Over a direct route: averages the chosen parameters of a deferred bucket, with no copy of them.
  absl::Status AverageNow(std::size_t position, const Select& chosen, const Locate& source,
                          const Locate& destination, int divisor);

  // Unpacks a deferred bucket ahead of Finish(), and passes its staging memory on to the next.
  absl::Status Retire(std::size_t position, const Locate& destination, int divisor,
                      Stream consumer);

  // Ends the step: unpacks the sums over `divisor`. Returns a trace of the buckets, in plan order.
  absl::StatusOr<std::vector<BucketTrace>> Finish(const Locate& destination, int divisor,
                                                  Stream consumer);

 private:
  struct Bucket {
    std::unique_ptr<Slot> slot;
    std::size_t awaited = 0;  // Gradients that have not arrived.
    Clock::time_point ready;
    // Of the transfer in flight: its parameters, and their places. Empty if there is none.
    std::vector<std::size_t> members;
    std::vector<Segment> segments;
    std::optional<BucketTrace> trace;  // If it has been sent in this step.
  };

  [[nodiscard]] const v1::Bucket& Planned(std::size_t position) const {
    return plan_.buckets(static_cast<int>(position));
  }
  [[nodiscard]] const v1::TensorSpec& Spec(std::size_t parameter) const {
    return parameters_.specs(static_cast<int>(parameter));
  }

  // Lays out the chosen parameters of a bucket, and begins its trace.
  Transfer Fill(std::size_t position, const Select& chosen);
  absl::Status LaunchNext(const Locate& source, std::span<const Stream> producers);
  absl::Status Unpack(Bucket& bucket, const Locate& destination, int divisor, Stream consumer);
  absl::Status PointSegments(const Bucket& bucket, const Locate& locate,
                             std::span<Segment> segments) const;

  GroupTransport& wire_;
  const v1::Parameters parameters_;
  const int group_size_;
  NonFiniteTracker watch_;
  v1::Plan plan_;
  std::vector<Bucket> buckets_;
  std::vector<std::unique_ptr<Slot>> spare_slots_;
  std::vector<Segment> destinations_;  // Kept for its memory.
  std::vector<std::size_t> bucket_of_;
  std::size_t always_sent_ = 0;  // Eager and held buckets, which come first.
  std::size_t launched_ = 0;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_BUCKETS_H_
