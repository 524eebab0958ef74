// Matches the heads of a group's queues, and answers them.
#ifndef GRADSYNC_SERVER_CORE_JOB_SEQUENCE_H_
#define GRADSYNC_SERVER_CORE_JOB_SEQUENCE_H_

#include <chrono>

#include "server/core/base/clock_types.h"
#include "server/core/detectors/detectors.h"
#include "server/core/state/event_outcome.h"
#include "server/core/state/group.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// A mismatch is reported when all members have arrived, since only then is it known who is the odd
// one out, but it waits no longer than this for them.
inline constexpr Duration kMismatchGrace = std::chrono::milliseconds(500);

// Completes every operation that can be completed. O(1) if there is none.
void Advance(Group& group, Roster& roster, Detectors& detectors, Time now, EventOutcome& outcome);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_JOB_SEQUENCE_H_
