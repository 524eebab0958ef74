// The plain records of a step that detectors read.
#ifndef GRADSYNC_SERVER_CORE_STATE_STEP_RECORD_H_
#define GRADSYNC_SERVER_CORE_STATE_STEP_RECORD_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "gradsync/v1/operation.pb.h"

namespace gradsync::server {

// The operation that each member of a group is at, by member. The entry is null for a member whose
// operation never reached the coordinator.
using Operations = std::span<const v1::Operation* const>;

// The members' reports of one parameter set in one step, by member. The entry is null for a member
// that ran out of data and followed the step, or whose report never reached the coordinator.
using Reports = std::span<const v1::SetReport* const>;

// Bitmaps of parameters. They cover only the members that neither skipped nor followed the step,
// and are empty if there is none.
struct StepSummary {
  std::string used_by_any;
  std::string used_by_all;
  std::string frozen_on_all;
};

// What happened to one parameter set in one step. The record borrows from the members' reports, so
// it is valid only until the step leaves their queues.
struct SetStepRecord {
  Reports reports;
  StepSummary summary;
  std::uint64_t step = 0;
  // A bitmap of the parameters that any member used, even one that skipped the step.
  std::string used;
  // A bitmap of the parameters whose gradients every member sends. A member that has no such
  // gradient sends zeros.
  std::string sent;
  // The parameters as they were before this step, if members declared them anew in it.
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

#endif  // GRADSYNC_SERVER_CORE_STATE_STEP_RECORD_H_
