// One registered model: its agreed declaration, its plan, and the verdicts of its steps.
#ifndef GRADSYNC_SERVER_CORE_STATE_PARAMETER_SET_H_
#define GRADSYNC_SERVER_CORE_STATE_PARAMETER_SET_H_

#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/v1/admin.pb.h"
#include "gradsync/v1/worker.pb.h"
#include "server/core/decide/planner.h"
#include "server/core/detectors/missing_gradients.h"
#include "server/core/detectors/replica_drift.h"
#include "server/core/state/bucket_times.h"

namespace gradsync::server {

// The bitmap of the parameters whose dtype can have a gradient.
std::string DifferentiableBitmap(const v1::Parameters& parameters);

class ParameterSet {
 public:
  // `registration` is the first member's.
  ParameterSet(std::uint32_t id, const v1::Register& registration, std::uint32_t group_size);

  std::uint32_t id() const { return id_; }
  const std::string& name() const { return name_; }
  const v1::Parameters& parameters() const { return parameters_; }
  const v1::Buffers& buffers() const { return buffers_; }
  const std::string& differentiable() const { return differentiable_; }
  const v1::Plan& plan() const { return planner_.plan(); }
  // Verdicts so far, which is also the number of the next step.
  std::uint64_t steps() const { return steps_; }

  // Whether a member has ever been out of data and followed a step.
  bool followed() const { return followed_; }
  DriftDetector& drift() { return drift_; }
  BucketTimes& bucket_times() { return bucket_times_; }

  v1::Registered Registered() const;

  v1::ResumedSet AsResumed() const;
  // Takes on the state that a member brought back, which is valid. The history starts afresh.
  void Restore(const v1::ResumedSet& resumed);

  // Ends a step. `reports` is by member, with null for one that followed. At least one is not
  // null, all are valid, and their declarations agree.
  v1::SetVerdict Decide(std::span<const v1::SetReport* const> reports, std::uint32_t divisor);

  // Whether a parameter has lacked a gradient for the first time since the last call.
  bool TakeNewlyMissing() { return std::exchange(newly_missing_, false); }

  // Each member may release the set once.
  void Release(std::uint32_t member);
  bool released_by(std::uint32_t member) const { return released_[member]; }
  bool released_by_all() const { return release_count_ == released_.size(); }

  // `ranks` is by member.
  v1::SetStatus Status(const std::string& group, std::span<const std::uint32_t> ranks) const;

 private:
  // Takes on what the members declared anew. Returns whether that includes parameters.
  bool Redeclare(std::span<const v1::SetReport* const> reports);

  std::uint32_t id_;
  std::string name_;
  std::uint64_t bucket_bytes_;
  v1::Parameters parameters_;
  v1::Buffers buffers_;
  std::string differentiable_;
  v1::Route route_;
  Planner planner_;
  MissingGradients missing_;
  bool newly_missing_ = false;
  DriftDetector drift_;
  BucketTimes bucket_times_;
  std::uint64_t steps_ = 0;
  bool followed_ = false;
  std::uint64_t steps_after_bypass_ = 0;
  std::vector<bool> released_;
  std::uint32_t release_count_ = 0;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_PARAMETER_SET_H_
