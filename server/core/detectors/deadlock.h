// Finds ranks that wait for each other, and sends or receives whose partner has left the job.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_DEADLOCK_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_DEADLOCK_H_

#include <chrono>

#include "server/core/base/clock_types.h"
#include "server/core/state/event_outcome.h"
#include "server/core/state/rank.h"
#include "server/core/state/waits.h"

namespace gradsync::server {

// Younger waits are ignored, because a message that would end them may still be on its way.
inline constexpr Duration kDeadlockGrace = std::chrono::milliseconds(250);

class DeadlockDetector {
 public:
  // Reports each deadlock once. Costs O(ranks) times the length of the longest chain of waits.
  void Check(const Waits& waits, const Roster& roster, Time now, EventOutcome& outcome);

 private:
  bool reported_ = false;  // The last check found a deadlock.
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_DEADLOCK_H_
