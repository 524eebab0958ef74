#include "client/reduce/transport_carrier.h"

#include <algorithm>
#include <utility>

#include "client/reduce/tensors.h"
#include "common/bitmap.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

bool AllParameters(std::size_t /*parameter*/) { return true; }

}  // namespace

TransportCarrier::TransportCarrier(GroupTransport& transport, const v1::Parameters& parameters,
                                   const NonFiniteTracker& non_finite, v1::Plan plan)
    : transport_(transport), parameters_(parameters), non_finite_(non_finite) {
  Replan(std::move(plan));
}

void TransportCarrier::Replan(v1::Plan plan) {
  plan_ = std::move(plan);
  // A slot's memory only grows, so keeping the old plan's slots would waste memory.
  buckets_.clear();
  spare_slot_.reset();
  buckets_.resize(plan_.buckets_size());
}

absl::Status TransportCarrier::Reserve() {
  if (transport_.route().process_group.empty() || parameters_.averaging().in_place()) {
    return absl::OkStatus();
  }
  for (std::size_t position = 0; position < buckets_.size(); ++position) {
    if (Planned(position).launch() == v1::LAUNCH_DEFERRED) break;
    const Transfer transfer = LayOut(position, AllParameters);
    buckets_[position] = {.slot = transport_.NewSlot()};
    GRADSYNC_RETURN_IF_ERROR(buckets_[position].slot->Reserve(transfer));
  }
  return absl::OkStatus();
}

std::vector<BucketLayout> TransportCarrier::Layouts() const {
  std::vector<BucketLayout> layouts;
  if (!parameters_.averaging().in_place()) return layouts;
  for (const v1::Bucket& bucket : plan_.buckets()) {
    if (bucket.launch() == v1::LAUNCH_DEFERRED) break;
    auto& [count, entries] = layouts.emplace_back();
    for (const std::uint32_t parameter : bucket.parameters()) {
      const v1::TensorSpec& spec = Spec(parameter);
      entries.push_back({parameter, Aligned(count, SizeOf(DTypeOf(spec))), PackedStrides(spec)});
      count = entries.back().offset + ElementCount(SizesOf(spec.shape()));
    }
  }
  return layouts;
}

void TransportCarrier::Lend(std::size_t position, FlatMemory memory) {
  buckets_[position].slot = transport_.NewSlot();
  buckets_[position].slot->Borrow(std::move(memory));
}

absl::Status TransportCarrier::Launch(std::size_t position, const BucketSources& sources) {
  GRADSYNC_RETURN_IF_ERROR(Start(position, AllParameters, sources));
  transport_.activity().CountLaunch();
  return absl::OkStatus();
}

absl::StatusOr<std::vector<BucketTrace>> TransportCarrier::Finish(
    const v1::SetVerdict& verdict, std::string_view results, std::string_view withheld,
    const BucketSources& sources, const GradientLocator& destinations, Stream consumer) {
  const Filter has_result = [&](std::size_t index) { return TestBit(results, index); };
  const GradientLocator only_results = [&](std::size_t index) -> auto& {
    return TestBit(results, index) ? destinations(index) : NoMemory();
  };
  GRADSYNC_RETURN_IF_ERROR(
      ReduceNamedBuckets(verdict, has_result, withheld, sources, only_results, consumer));
  return UnpackAll(only_results, static_cast<int>(verdict.divisor()), consumer);
}

absl::Status TransportCarrier::Discard(Stream consumer) {
  const GradientLocator nowhere = [](std::size_t /*index*/) -> auto& { return NoMemory(); };
  return UnpackAll(nowhere, 1, consumer).status();
}

absl::Status TransportCarrier::ReduceNamedBuckets(const v1::SetVerdict& verdict,
                                                  const Filter& chosen, std::string_view withheld,
                                                  const BucketSources& sources,
                                                  const GradientLocator& destinations,
                                                  Stream consumer) {
  const auto& positions = verdict.buckets();
  const auto divisor = static_cast<int>(verdict.divisor());
  const auto is_launched = [](const Bucket& bucket) { return bucket.trace.has_value(); };
  if (transport_.route().is_direct() && std::ranges::none_of(buckets_, is_launched)) {
    for (const std::uint32_t position : positions) {
      GRADSYNC_RETURN_IF_ERROR(
          AverageDirectly(position, chosen, sources.locate, destinations, divisor));
    }
    return absl::OkStatus();
  }
  for (const std::uint32_t position : positions) {
    Bucket& bucket = buckets_[position];
    if (!parameters_.averaging().in_place()) {
      GRADSYNC_RETURN_IF_ERROR(Start(position, chosen, sources));
    } else if (is_launched(bucket)) {
      GRADSYNC_RETURN_IF_ERROR(AddWithheld(position, verdict, withheld, sources));
    } else {
      // `gradient_as_bucket_view` promises that there is no second copy of the gradients. So one
      // deferred bucket is in flight at a time, and passes its flat array on to the next.
      bucket.slot = std::move(spare_slot_);
      GRADSYNC_RETURN_IF_ERROR(Start(position, chosen, sources));
      GRADSYNC_RETURN_IF_ERROR(Unpack(bucket, destinations, divisor, consumer));
      spare_slot_ = std::move(bucket.slot);
    }
  }
  return absl::OkStatus();
}

Transfer TransportCarrier::LayOut(std::size_t position, const Filter& chosen) {
  Transfer transfer{.dtype = DTypeOf(Spec(Planned(position).parameters(0))),
                    .mark = non_finite_.mark()};
  if (const v1::DataType narrow = parameters_.averaging().wire_dtype();
      narrow != v1::DATA_TYPE_UNSPECIFIED && transfer.dtype == DType::kFloat32) {
    transfer.dtype = static_cast<DType>(narrow);
    transfer.narrowed = true;
  }
  Bucket& bucket = buckets_[position];
  bucket.parameters.clear();
  bucket.segments.clear();
  for (const std::uint32_t parameter : Planned(position).parameters()) {
    if (!chosen(parameter)) continue;
    Segment& segment = bucket.segments.emplace_back();
    segment.offset = Aligned(transfer.count, SizeOf(transfer.dtype));
    segment.count = ElementCount(SizesOf(Spec(parameter).shape()));
    segment.non_finite_flag = non_finite_.flag(parameter);
    transfer.count = segment.offset + segment.count;
    bucket.parameters.push_back(parameter);
  }
  bucket.trace = BucketTrace{transfer.count * SizeOf(transfer.dtype), Clock::now()};
  return transfer;
}

absl::Status TransportCarrier::Start(std::size_t position, const Filter& chosen,
                                     const BucketSources& sources) {
  Bucket& bucket = buckets_[position];
  const Transfer transfer = LayOut(position, chosen);
  GRADSYNC_RETURN_IF_ERROR(PointSegments(bucket, sources.locate, bucket.segments));

  if (bucket.slot == nullptr) bucket.slot = transport_.NewSlot();
  if (absl::Status status = bucket.slot->Reserve(transfer); !status.ok()) {
    bucket = {};  // Nothing has been sent, so the launch can be tried again.
    return status;
  }
  return transport_.Start(*bucket.slot, transfer, bucket.segments, 1.0 / transport_.size(),
                          sources.producers);
}

absl::Status TransportCarrier::AddWithheld(std::size_t position, const v1::SetVerdict& verdict,
                                           std::string_view withheld,
                                           const BucketSources& sources) {
  Bucket& bucket = buckets_[position];
  const Transfer transfer = LayOut(position, AllParameters);
  const GradientLocator only_withheld = [&](std::size_t index) -> auto& {
    return TestBit(withheld, index) ? sources.locate(index) : NoMemory();
  };
  GRADSYNC_RETURN_IF_ERROR(PointSegments(bucket, only_withheld, bucket.segments));
  scratch_segments_.clear();
  for (std::size_t i = 0; i < bucket.parameters.size(); ++i) {
    const auto keeper = verdict.keepers().find(bucket.parameters[i]);
    const std::uint32_t member = keeper == verdict.keepers().end() ? 0 : keeper->second;
    // The keeper packs nothing, which leaves the first sum in the flat array.
    if (TestBit(withheld, bucket.parameters[i]) ||
        std::cmp_not_equal(member, transport_.member())) {
      scratch_segments_.push_back(bucket.segments[i]);
    }
  }
  return transport_.Start(*bucket.slot, transfer, scratch_segments_, 1.0 / transport_.size(),
                          sources.producers);
}

absl::Status TransportCarrier::AverageDirectly(std::size_t position, const Filter& chosen,
                                               const GradientLocator& sources,
                                               const GradientLocator& destinations, int divisor) {
  Bucket& bucket = buckets_[position];
  const Transfer transfer = LayOut(position, chosen);
  scratch_segments_ = bucket.segments;
  GRADSYNC_RETURN_IF_ERROR(PointSegments(bucket, sources, bucket.segments));
  GRADSYNC_RETURN_IF_ERROR(PointSegments(bucket, destinations, scratch_segments_));
  bucket.parameters.clear();
  const double size = transport_.size();
  GRADSYNC_RETURN_IF_ERROR(transport_.Run(
      transfer, {bucket.segments, scratch_segments_, 1 / size, size / divisor}, nullptr));
  if (bucket.trace) bucket.trace->arrived = Clock::now();
  return absl::OkStatus();
}

absl::Status TransportCarrier::Unpack(Bucket& bucket, const GradientLocator& destinations,
                                      int divisor, Stream consumer) {
  if (bucket.parameters.empty() || !bucket.trace) return absl::OkStatus();
  const double scale = static_cast<double>(transport_.size()) / divisor;
  GRADSYNC_RETURN_IF_ERROR(PointSegments(bucket, destinations, bucket.segments));
  GRADSYNC_RETURN_IF_ERROR(transport_.Finish(*bucket.slot, bucket.segments, scale, consumer));
  bucket.parameters.clear();
  bucket.trace->arrived = bucket.slot->ArrivedAt();
  return absl::OkStatus();
}

absl::StatusOr<std::vector<BucketTrace>> TransportCarrier::UnpackAll(
    const GradientLocator& destinations, int divisor, Stream consumer) {
  std::vector<BucketTrace> traces;
  for (Bucket& bucket : buckets_) {
    GRADSYNC_RETURN_IF_ERROR(Unpack(bucket, destinations, divisor, consumer));
    if (const auto trace = std::exchange(bucket.trace, std::nullopt)) traces.push_back(*trace);
  }
  return traces;
}

absl::Status TransportCarrier::PointSegments(const Bucket& bucket, const GradientLocator& locate,
                                             std::span<Segment> segments) const {
  for (std::size_t i = 0; i < bucket.parameters.size(); ++i) {
    const GradientMemory& memory = locate(bucket.parameters[i]);
    segments[i].data = memory.data;
    if (memory.data == nullptr) continue;
    GRADSYNC_ASSIGN_OR_RETURN(segments[i].layout,
                              PackingLayout(Spec(bucket.parameters[i]), memory.strides));
  }
  return absl::OkStatus();
}

}  // namespace gradsync::internal
