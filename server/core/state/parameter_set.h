// One model that the members of a group have registered.
#ifndef GRADSYNC_SERVER_CORE_STATE_PARAMETER_SET_H_
#define GRADSYNC_SERVER_CORE_STATE_PARAMETER_SET_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "gradsync/v1/admin.pb.h"
#include "gradsync/v1/worker.pb.h"
#include "server/core/decide/step_decider.h"
#include "server/core/decide/step_record.h"
#include "server/core/state/bucket_times.h"

namespace gradsync::server {

// A StepDecider, with the coordinator's bookkeeping around it: which members still use the
// parameter set, and what operators are shown. Always owned through a std::shared_ptr, by its group
// and by the queued steps that report it.
class ParameterSet : public std::enable_shared_from_this<ParameterSet> {
 public:
  // `registration` is the Register message of member 0.
  ParameterSet(std::uint32_t id, const v1::Register& registration, std::uint32_t group_size);

  const std::string& name() const { return name_; }

  // StepDecider describes these.
  std::uint32_t id() const { return decider_.id(); }
  const v1::Parameters& parameters() const { return decider_.parameters(); }
  const v1::Buffers& buffers() const { return decider_.buffers(); }
  const std::string& differentiable() const { return decider_.differentiable(); }
  const v1::Plan& plan() const { return decider_.plan(); }
  std::uint64_t steps() const { return decider_.steps(); }
  v1::Registered Registered() const { return decider_.Registered(); }
  SetStepRecord Decide(Reports reports, std::uint32_t divisor);

  // Whether a member has ever run out of data and followed a step.
  bool followed() const { return followed_; }
  BucketTimes& bucket_times() { return bucket_times_; }

  // The parameter set in the form in which a reconnecting member would send it.
  v1::ResumedSet AsResumed() const;
  // Continues from the validated state that a reconnecting member sent.
  void Restore(const v1::ResumedSet& resumed);
  // How often Restore() has been called. What was observed before a restore no longer applies.
  std::uint64_t restores() const { return restores_; }

  // Notes that `member` has dropped the model. To be called at most once for each member.
  void Release(std::uint32_t member);
  bool released_by(std::uint32_t member) const { return released_[member]; }
  bool released_by_all() const { return release_count_ == released_.size(); }

  // Describes the parameter set for operators, without `missing_gradients`, which a detector keeps.
  // `group` is the group's name, and `ranks` its ranks by member.
  v1::SetStatus Status(const std::string& group, std::span<const std::uint32_t> ranks) const;

 private:
  std::string name_;
  StepDecider decider_;
  v1::Route route_;  // The transports of the latest step.
  BucketTimes bucket_times_;
  bool followed_ = false;
  std::uint64_t restores_ = 0;
  std::vector<bool> released_;  // By member.
  std::uint32_t release_count_ = 0;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_PARAMETER_SET_H_
