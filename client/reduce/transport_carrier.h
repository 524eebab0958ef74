// Reduces the buckets of the vote's plan over a transport.
#ifndef GRADSYNC_CLIENT_REDUCE_TRANSPORT_CARRIER_H_
#define GRADSYNC_CLIENT_REDUCE_TRANSPORT_CARRIER_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "client/observe/non_finite_tracker.h"
#include "client/reduce/bucket_carrier.h"
#include "client/reduce/group_transport.h"
#include "gradsync/v1/model.pb.h"
#include "gradsync/v1/operation.pb.h"

namespace gradsync::internal {

// When one bucket was in flight in a step.
struct BucketTrace {
  std::int64_t bytes = 0;
  Clock::time_point launched;
  std::optional<Clock::time_point> arrived;  // Absent if the host does not know, as on a GPU.
};

// Where each gradient lies in a bucket's flat array. Units are elements.
struct BucketLayout {
  struct Entry {
    std::size_t parameter;
    std::int64_t offset;
    Dims strides;
  };

  std::int64_t count = 0;
  std::vector<Entry> entries;
};

// Serves one declaration of a parameter set. Gradients are divided by the group's size as they are
// packed, which keeps a float16 sum from overflowing. Packing also raises the non-finite flags.
class TransportCarrier final : public BucketCarrier {
 public:
  // `transport`, `parameters` and `non_finite` must outlive the carrier.
  TransportCarrier(GroupTransport& transport, const v1::Parameters& parameters,
                   const NonFiniteTracker& non_finite, v1::Plan plan);

  [[nodiscard]] const v1::Plan& plan() const override { return plan_; }
  // Only between steps.
  void Replan(v1::Plan plan);
  // Allocates the plan's eager and held buckets now, if they are in the framework's memory. Call it
  // after a step, when the activations are gone and the old plan's buckets have just been freed.
  absl::Status Reserve();

  absl::StatusOr<bool> CanOverlap() override { return true; }
  absl::Status Launch(std::size_t position, const BucketSources& sources) override;
  absl::StatusOr<bool> IsBusy() override { return false; }
  absl::Status AwaitIdle() override { return absl::OkStatus(); }

  // Reduces the buckets that `verdict` names, each with only its parameters in the bitmap
  // `results`. Then writes the averages of those parameters, from all of the step's buckets, to
  // `destinations`. Work queued next on `consumer` sees them. Returns the traces in plan order.
  // `withheld` is the bitmap of that name in this member's report.
  absl::StatusOr<std::vector<BucketTrace>> Finish(
      const v1::SetVerdict& verdict, std::string_view results, std::string_view withheld,
      const BucketSources& sources, const GradientLocator& destinations, Stream consumer);

  // In place of Finish(): completes the launched buckets and drops their results.
  absl::Status Discard(Stream consumer);

  // With `gradient_as_bucket_view`, the layouts of the eager and held buckets. Otherwise empty.
  [[nodiscard]] std::vector<BucketLayout> Layouts() const;

  // Makes `memory` the flat array of an eager or held bucket that has not been launched, until the
  // next plan. A gradient that lies at its own offset there is not copied, and is overwritten from
  // the moment of the launch.
  void Lend(std::size_t position, FlatMemory memory);

 private:
  using Filter = std::function<bool(std::size_t parameter)>;

  struct Bucket {
    std::unique_ptr<Slot> slot;
    // The parameters in the transfer that is in flight, and a segment for each. `parameters` is
    // empty when no transfer is.
    std::vector<std::size_t> parameters;
    std::vector<Segment> segments;
    std::optional<BucketTrace> trace;  // Present if the bucket has been launched in this step.
  };

  [[nodiscard]] const v1::Bucket& Planned(std::size_t position) const {
    return plan_.buckets(static_cast<int>(position));
  }
  [[nodiscard]] const v1::TensorSpec& Spec(std::size_t parameter) const {
    return parameters_.specs(static_cast<int>(parameter));
  }

  // Assigns offsets to those of a bucket's parameters that `chosen` accepts, and begins its trace.
  Transfer LayOut(std::size_t position, const Filter& chosen);
  absl::Status Start(std::size_t position, const Filter& chosen, const BucketSources& sources);
  // Sends a bucket again whose first sum has overwritten the gradients; see `SetVerdict.keepers`.
  absl::Status AddWithheld(std::size_t position, const v1::SetVerdict& verdict,
                           std::string_view withheld, const BucketSources& sources);
  absl::Status ReduceNamedBuckets(const v1::SetVerdict& verdict, const Filter& chosen,
                                  std::string_view withheld, const BucketSources& sources,
                                  const GradientLocator& destinations, Stream consumer);
  // Over a direct route: averages the gradients where they lie, with no flat array.
  absl::Status AverageDirectly(std::size_t position, const Filter& chosen,
                               const GradientLocator& sources, const GradientLocator& destinations,
                               int divisor);
  absl::Status Unpack(Bucket& bucket, const GradientLocator& destinations, int divisor,
                      Stream consumer);
  absl::StatusOr<std::vector<BucketTrace>> UnpackAll(const GradientLocator& destinations,
                                                     int divisor, Stream consumer);
  // Sets the address and layout of each of `segments`, which match the bucket's parameters.
  absl::Status PointSegments(const Bucket& bucket, const GradientLocator& locate,
                             std::span<Segment> segments) const;

  GroupTransport& transport_;
  const v1::Parameters& parameters_;
  const NonFiniteTracker& non_finite_;
  v1::Plan plan_;
  std::vector<Bucket> buckets_;
  std::unique_ptr<Slot> spare_slot_;       // Deferred buckets share this, with `in_place`.
  std::vector<Segment> scratch_segments_;  // A member, so that a step need not allocate.
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_TRANSPORT_CARRIER_H_
