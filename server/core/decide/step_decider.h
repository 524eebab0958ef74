// Turns the members' reports of a step into the verdict for one parameter set.
#ifndef GRADSYNC_SERVER_CORE_DECIDE_STEP_DECIDER_H_
#define GRADSYNC_SERVER_CORE_DECIDE_STEP_DECIDER_H_

#include <cstdint>
#include <optional>
#include <string>

#include "gradsync/v1/operation.pb.h"
#include "gradsync/v1/worker.pb.h"
#include "server/core/decide/planner.h"
#include "server/core/decide/step_record.h"

namespace gradsync::server {

// Holds all that the verdicts of one parameter set depend on: the agreed parameters and buffers,
// the planner and the count of steps. Deterministic: the same reports give the same verdicts.
class StepDecider {
 public:
  // `id` names the parameter set within its group. `registration` is the Register message of member
  // 0.
  StepDecider(std::uint32_t id, const v1::Register& registration);

  std::uint32_t id() const { return id_; }
  const v1::Parameters& parameters() const { return parameters_; }
  const v1::Buffers& buffers() const { return buffers_; }
  // The bitmap of the parameters whose dtype can have a gradient.
  const std::string& differentiable() const { return differentiable_; }
  // The plan for the next step.
  const v1::Plan& plan() const { return planner_.plan(); }
  // The number of verdicts so far, which is also the number of the next step.
  std::uint64_t steps() const { return steps_; }

  // The answer to a registration: the id, the agreed parameters and the current plan.
  v1::Registered Registered() const;

  // Decides a step, and revises the plan for the next. Requires that at least one report is
  // present, that all have passed validation, and that DeclarationsAgree(). `divisor` is what the
  // sum of the gradients is divided by.
  SetStepRecord Decide(Reports reports, std::uint32_t divisor);

  // Continues from the validated state that a reconnecting member sent.
  void Restore(const v1::ResumedSet& resumed);

 private:
  // Adopts the parameters and buffers that the members declared anew in this step, if any. New
  // parameters start a new plan, which goes into `record.verdict.redeclared`.
  void Redeclare(SetStepRecord& record);

  std::uint32_t id_;
  std::uint64_t bucket_bytes_;
  v1::Parameters parameters_;
  v1::Buffers buffers_;
  std::string differentiable_;
  Planner planner_;
  std::uint64_t steps_ = 0;
  // The steps in which a member said that it had applied gradients that bypassed the wrapper.
  std::uint64_t steps_after_bypass_ = 0;
};

// The report of the lowest member that did not follow the step. There must be such a member.
const v1::SetReport& FirstReport(Reports reports);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DECIDE_STEP_DECIDER_H_
