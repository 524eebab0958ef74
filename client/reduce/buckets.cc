#include "client/reduce/buckets.h"

#include <utility>

#include "client/reduce/tensors.h"
#include "common/status_macros.h"

namespace gradsync::internal {

Buckets::Buckets(GroupTransport& wire, NonFiniteFlags alarms, v1::Parameters parameters,
                 v1::Plan plan, int group_size)
    : wire_(wire),
      parameters_(std::move(parameters)),
      group_size_(group_size),
      watch_(std::move(alarms), parameters_.specs_size()),
      bucket_of_(parameters_.specs_size()) {
  Replan(std::move(plan));
}

void Buckets::Replan(v1::Plan plan) {
  plan_ = std::move(plan);
  // Slots only grow, so those of the old plan would waste memory.
  buckets_.clear();
  spare_slots_.clear();
  buckets_.resize(plan_.buckets_size());
  always_sent_ = 0;
  for (std::size_t position = 0; position < buckets_.size(); ++position) {
    if (Planned(position).launch() != v1::LAUNCH_DEFERRED) ++always_sent_;
    for (const std::uint32_t parameter : Planned(position).parameters()) {
      bucket_of_[parameter] = position;
    }
  }
  BeginBackward();
}

std::vector<BucketLayout> Buckets::Layouts() const {
  if (!parameters_.averaging().in_place()) return {};
  std::vector<BucketLayout> layouts(always_sent_);
  for (std::size_t position = 0; position < always_sent_; ++position) {
    auto& [count, places] = layouts[position];
    for (const std::uint32_t parameter : Planned(position).parameters()) {
      const v1::TensorSpec& spec = Spec(parameter);
      places.push_back({parameter, Aligned(count, SizeOf(DTypeOf(spec))), PackedStrides(spec)});
      count = places.back().offset + ElementCount(SizesOf(spec.shape()));
    }
  }
  return layouts;
}

void Buckets::Lend(std::size_t position, FlatMemory memory) {
  buckets_[position].slot = wire_.NewSlot();
  buckets_[position].slot->Borrow(std::move(memory));
}

void Buckets::BeginBackward() {
  watch_.NextMark();
  for (std::size_t position = 0; position < buckets_.size(); ++position) {
    buckets_[position].awaited = Planned(position).parameters_size();
  }
}

void Buckets::Arrive(std::size_t parameter) {
  Bucket& bucket = buckets_[bucket_of_[parameter]];
  if (--bucket.awaited == 0) bucket.ready = Clock::now();
}

std::vector<Clock::time_point> Buckets::ReadyTimes(Clock::time_point end) const {
  std::vector<Clock::time_point> times(always_sent_, end);
  for (std::size_t position = 0; position < always_sent_; ++position) {
    if (buckets_[position].awaited == 0 && Planned(position).launch() == v1::LAUNCH_EAGER) {
      times[position] = buckets_[position].ready;
    }
  }
  return times;
}

absl::Status Buckets::LaunchReady(const Locate& source, std::span<const Stream> producers) {
  while (launched_ < always_sent_ && Planned(launched_).launch() == v1::LAUNCH_EAGER &&
         buckets_[launched_].awaited == 0) {
    GRADSYNC_RETURN_IF_ERROR(LaunchNext(source, producers));
  }
  return absl::OkStatus();
}

absl::Status Buckets::LaunchRest(const Locate& source, std::span<const Stream> producers) {
  while (launched_ < always_sent_) GRADSYNC_RETURN_IF_ERROR(LaunchNext(source, producers));
  return absl::OkStatus();
}

absl::Status Buckets::LaunchNext(const Locate& source, std::span<const Stream> producers) {
  const Select all = [](std::size_t /*parameter*/) { return true; };
  GRADSYNC_RETURN_IF_ERROR(LaunchSome(launched_, all, source, producers));
  ++launched_;
  wire_.progress().CountLaunch();
  return absl::OkStatus();
}

Transfer Buckets::Fill(std::size_t position, const Select& chosen) {
  Transfer transfer{.dtype = DTypeOf(Spec(Planned(position).parameters(0))), .mark = watch_.mark()};
  if (const v1::DataType wire = parameters_.averaging().wire_dtype();
      wire != v1::DATA_TYPE_UNSPECIFIED && transfer.dtype == DType::kFloat32) {
    transfer.dtype = static_cast<DType>(wire);
    transfer.narrowed = true;
  }
  Bucket& bucket = buckets_[position];
  bucket.members.clear();
  bucket.segments.clear();
  for (const std::uint32_t parameter : Planned(position).parameters()) {
    if (!chosen(parameter)) continue;
    Segment& segment = bucket.segments.emplace_back();
    segment.offset = Aligned(transfer.count, SizeOf(transfer.dtype));
    segment.count = ElementCount(SizesOf(Spec(parameter).shape()));
    segment.alarm = watch_.alarm(parameter);
    transfer.count = segment.offset + segment.count;
    bucket.members.push_back(parameter);
  }
  bucket.trace = BucketTrace{transfer.count * SizeOf(transfer.dtype), Clock::now()};
  return transfer;
}

absl::Status Buckets::AverageNow(std::size_t position, const Select& chosen, const Locate& source,
                                 const Locate& destination, int divisor) {
  Bucket& bucket = buckets_[position];
  const Transfer transfer = Fill(position, chosen);
  destinations_ = bucket.segments;
  GRADSYNC_RETURN_IF_ERROR(PointSegments(bucket, source, bucket.segments));
  GRADSYNC_RETURN_IF_ERROR(PointSegments(bucket, destination, destinations_));
  bucket.members.clear();
  const double size = group_size_;
  GRADSYNC_RETURN_IF_ERROR(
      wire_.Run(transfer, {bucket.segments, destinations_, 1 / size, size / divisor}, nullptr));
  if (bucket.trace) bucket.trace->arrived = Clock::now();
  return absl::OkStatus();
}

absl::Status Buckets::LaunchSome(std::size_t position, const Select& chosen, const Locate& source,
                                 std::span<const Stream> producers) {
  Bucket& bucket = buckets_[position];
  const Transfer transfer = Fill(position, chosen);
  GRADSYNC_RETURN_IF_ERROR(PointSegments(bucket, source, bucket.segments));

  if (bucket.slot == nullptr && position >= always_sent_ && !spare_slots_.empty()) {
    bucket.slot = std::move(spare_slots_.back());
    spare_slots_.pop_back();
  }
  if (bucket.slot == nullptr) bucket.slot = wire_.NewSlot();
  // Scaling before the sum keeps float16 from overflowing.
  return wire_.Start(*bucket.slot, transfer, bucket.segments, 1.0 / group_size_, producers);
}

absl::Status Buckets::Retire(std::size_t position, const Locate& destination, int divisor,
                             Stream consumer) {
  GRADSYNC_RETURN_IF_ERROR(Unpack(buckets_[position], destination, divisor, consumer));
  spare_slots_.push_back(std::move(buckets_[position].slot));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<BucketTrace>> Buckets::Finish(const Locate& destination, int divisor,
                                                         Stream consumer) {
  std::vector<BucketTrace> traces;
  for (Bucket& bucket : buckets_) {
    GRADSYNC_RETURN_IF_ERROR(Unpack(bucket, destination, divisor, consumer));
    if (const auto trace = std::exchange(bucket.trace, std::nullopt)) traces.push_back(*trace);
  }
  launched_ = 0;
  return traces;
}

absl::Status Buckets::Unpack(Bucket& bucket, const Locate& destination, int divisor,
                             Stream consumer) {
  if (bucket.members.empty() || !bucket.trace) return absl::OkStatus();
  const double scale = static_cast<double>(group_size_) / divisor;
  GRADSYNC_RETURN_IF_ERROR(PointSegments(bucket, destination, bucket.segments));
  GRADSYNC_RETURN_IF_ERROR(wire_.Finish(*bucket.slot, bucket.segments, scale, consumer));
  bucket.members.clear();
  bucket.trace->arrived = bucket.slot->ArrivedAt();
  return absl::OkStatus();
}

absl::Status Buckets::PointSegments(const Bucket& bucket, const Locate& locate,
                                    std::span<Segment> segments) const {
  for (std::size_t i = 0; i < bucket.members.size(); ++i) {
    const GradientMemory& memory = locate(bucket.members[i]);
    segments[i].data = memory.data;
    if (memory.data == nullptr) continue;
    GRADSYNC_ASSIGN_OR_RETURN(segments[i].layout,
                              PackingLayout(Spec(bucket.members[i]), memory.strides));
  }
  return absl::OkStatus();
}

}  // namespace gradsync::internal
