// One model that the members of a group have registered.
#ifndef GRADSYNC_SERVER_CORE_STATE_PARAMETER_SET_H_
#define GRADSYNC_SERVER_CORE_STATE_PARAMETER_SET_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/v1/admin.pb.h"
#include "gradsync/v1/worker.pb.h"
#include "server/core/state/bucket_times.h"
#include "server/core/state/step_record.h"

namespace gradsync::server {

// The coordinator's copy of what the members have agreed on, with which members still use the
// parameter set, and what operators are shown. Always owned through a std::shared_ptr, by its group
// and by the queued steps that report it.
class ParameterSet : public std::enable_shared_from_this<ParameterSet> {
 public:
  // `registration` is the Register message of any member.
  ParameterSet(std::uint32_t id, const v1::Register& registration, std::uint32_t group_size);

  const std::string& name() const { return name_; }

  std::uint32_t id() const { return id_; }
  const v1::Parameters& parameters() const { return parameters_; }
  const v1::Buffers& buffers() const { return buffers_; }
  // The bitmap of the parameters whose dtype can have a gradient.
  const std::string& differentiable() const { return differentiable_; }
  // The plan of the next step, as far as the coordinator knows.
  const v1::Plan& plan() const { return plan_; }
  // The number of steps so far, which is also the number of the next.
  std::uint64_t steps() const { return steps_; }

  // Counts a step, and takes any new declarations. At least one report must be present, and all
  // must have passed validation. `is_followed` says that some member was out of data.
  SetStepRecord AddStep(Reports reports, bool is_followed);
  // Ignores a plan that is older than plan() or does not fit the parameters, as after a gap.
  void AdoptPlan(const v1::Plan& plan);

  // Whether a member has ever run out of data and followed a step.
  bool followed() const { return followed_; }
  void set_bucket_times(BucketTimes times) { bucket_times_ = std::move(times); }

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
  // Takes new parameters. Until member 0 sends their plan, one deferred bucket stands for that.
  void Declare(const v1::Parameters& parameters);

  std::string name_;
  std::uint32_t id_;
  v1::Parameters parameters_;
  v1::Buffers buffers_;
  std::string differentiable_;
  v1::Plan plan_;
  std::string launched_;  // LaunchedBitmap() of `plan_`.
  std::uint64_t steps_ = 0;
  v1::Route route_;  // The transports of the latest step.
  BucketTimes bucket_times_;
  bool followed_ = false;
  std::uint64_t restores_ = 0;
  std::vector<bool> released_;  // By member.
  std::uint32_t release_count_ = 0;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_PARAMETER_SET_H_
