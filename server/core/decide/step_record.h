// The plain records that deciding a step produces, and that detectors read.
#ifndef GRADSYNC_SERVER_CORE_DECIDE_STEP_RECORD_H_
#define GRADSYNC_SERVER_CORE_DECIDE_STEP_RECORD_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "gradsync/v1/operation.pb.h"
#include "server/core/decide/step_summary.h"

namespace gradsync::server {

// The operation that each member of a group is at, by member. No entry is null.
using Operations = std::span<const v1::Operation* const>;

// The members' reports of one parameter set in one step, by member. The entry is null for a member
// that ran out of data and followed the step.
using Reports = std::span<const v1::SetReport* const>;

// What happened to one parameter set in one step. The record borrows from the members' reports, so
// it is valid only until the step is answered.
struct SetStepRecord {
  Reports reports;
  StepSummary summary;
  // The answer that every member gets.
  v1::SetVerdict verdict;
  // A bitmap of the parameters whose gradients every member sends. A member that has no such
  // gradient sends zeros.
  std::string sent;
  // The parameters as they were before this step, if the step replaced them with a new list.
  std::optional<v1::Parameters> replaced_parameters;
};

// How the members of a group spent one step. Borrows from their reports, as SetStepRecord does.
struct StepTimesRecord {
  // Null for a member that skipped or followed the step, or sent no times.
  std::vector<const v1::PhaseTimes*> by_member;
  // Whether every entry of `by_member` is present.
  bool complete = false;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DECIDE_STEP_RECORD_H_
