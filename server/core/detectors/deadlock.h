// Finds ranks that wait for each other, or for one that has left.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_DEADLOCK_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_DEADLOCK_H_

#include <chrono>

#include "server/core/base/clock_types.h"
#include "server/core/state/event_outcome.h"
#include "server/core/state/rank.h"
#include "server/core/state/waits.h"

namespace gradsync::server {

// A wait that a message now on its way would end is never as old as this.
inline constexpr Duration kDeadlockGrace = std::chrono::milliseconds(250);

class DeadlockDetector {
 public:
  // Reports each deadlock once. O(ranks) for each link in the longest chain of waits.
  void Check(const Waits& waits, const Roster& roster, Time now, EventOutcome& outcome);

 private:
  bool reported_ = false;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_DEADLOCK_H_
