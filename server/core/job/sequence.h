// Follows a group's sequence of operations: compares the heads of the members' queues, explains why
// they cannot be completed, and passes the records of those that can to the detectors.
#ifndef GRADSYNC_SERVER_CORE_JOB_SEQUENCE_H_
#define GRADSYNC_SERVER_CORE_JOB_SEQUENCE_H_

#include <chrono>

#include "absl/functional/function_ref.h"
#include "server/core/base/clock_types.h"
#include "server/core/detectors/detectors.h"
#include "server/core/state/event_outcome.h"
#include "server/core/state/gaps.h"
#include "server/core/state/group.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// Only when all members have arrived is it known which are in the minority, so the finding of a
// mismatch waits for them, but no longer than this.
inline constexpr Duration kMismatchGrace = std::chrono::milliseconds(500);

// Made for one event. All its fields but the time are borrowed.
struct Sequence {
  // Completes, in order, every operation that all members have reported. Sets `outcome.stop` if
  // their operations do not match. O(1) if nothing can be completed.
  void Advance();
  // Also completes those that the vote has answered, and whose missing reports will not come. The
  // detectors do not see these.
  void CatchUp();

  Group& group;
  Roster& roster;
  Detectors& detectors;
  Gaps& gaps;
  Time now;
  EventOutcome& outcome;
  // Takes the messages that were held behind an operation, once that is complete.
  absl::FunctionRef<void(HeldMessages)> release;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_JOB_SEQUENCE_H_
