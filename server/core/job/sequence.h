// Matches the heads of a group's queues and answers them. This is where the rules in decide/ are
// applied, and where their records are passed to the detectors.
#ifndef GRADSYNC_SERVER_CORE_JOB_SEQUENCE_H_
#define GRADSYNC_SERVER_CORE_JOB_SEQUENCE_H_

#include <chrono>

#include "server/core/base/clock_types.h"
#include "server/core/detectors/detectors.h"
#include "server/core/state/event_outcome.h"
#include "server/core/state/group.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// Only when all members have arrived is it known which are in the minority, so the finding of a
// mismatch waits for them, but no longer than this.
inline constexpr Duration kMismatchGrace = std::chrono::milliseconds(500);

// Completes, in order, every operation that all members have reached. Sets `outcome.stop` if their
// operations do not match. O(1) if nothing can be completed.
void Advance(Group& group, Roster& roster, Detectors& detectors, Time now, EventOutcome& outcome);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_JOB_SEQUENCE_H_
