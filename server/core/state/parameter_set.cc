#include "server/core/state/parameter_set.h"

#include <algorithm>

#include "common/resumed_set.h"
#include "common/text.h"
#include "server/core/base/limits.h"
#include "server/core/base/tensors.h"

namespace gradsync::server {

ParameterSet::ParameterSet(std::uint32_t id, const v1::Register& registration,
                           std::uint32_t group_size)
    : name_(registration.name()), decider_(id, registration), released_(group_size) {}

SetStepRecord ParameterSet::Decide(Reports reports, std::uint32_t divisor) {
  bucket_times_.Close(plan().version());
  followed_ |= std::ranges::count(reports, nullptr) > 0;
  route_ = FirstReport(reports).route();
  route_.set_obstacle(Clip(route_.obstacle(), kMaxTextBytes));
  route_.set_process_group(Clip(route_.process_group(), kMaxTextBytes));
  return decider_.Decide(reports, divisor);
}

v1::ResumedSet ParameterSet::AsResumed() const {
  v1::Register registration;
  *registration.mutable_buffers() = buffers();
  v1::ResumedSet resumed = NewResumedSet(registration, Registered());
  resumed.set_steps(steps());
  resumed.set_followed(followed_);
  return resumed;
}

void ParameterSet::Restore(const v1::ResumedSet& resumed) {
  decider_.Restore(resumed);
  followed_ = resumed.followed();
  ++restores_;
}

void ParameterSet::Release(std::uint32_t member) {
  released_[member] = true;
  ++release_count_;
}

v1::SetStatus ParameterSet::Status(const std::string& group,
                                   std::span<const std::uint32_t> ranks) const {
  v1::SetStatus status;
  status.set_name(name_);
  status.set_id(id());
  status.set_group(group);
  status.mutable_ranks()->Add(ranks.begin(), ranks.end());
  status.set_released(released_by_all());
  status.set_steps(steps());
  status.set_parameter_count(parameters().specs_size());
  status.set_backend(parameters().backend());
  *status.mutable_route() = route_;
  *status.mutable_averaging() = parameters().averaging();
  status.set_plan_version(plan().version());
  for (const v1::Bucket& bucket : plan().buckets()) {
    v1::BucketStatus& described = *status.add_buckets();
    described.set_launch(bucket.launch());
    for (const std::uint32_t index : bucket.parameters()) {
      const v1::TensorSpec& spec = parameters().specs(static_cast<int>(index));
      described.set_dtype(spec.dtype());
      described.set_bytes(described.bytes() + ByteSize(spec));
      described.add_parameters(spec.name());
    }
    status.set_bytes(status.bytes() + described.bytes());
  }
  bucket_times_.Describe(status);
  return status;
}

}  // namespace gradsync::server
