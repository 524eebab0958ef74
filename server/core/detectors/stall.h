// Finds ranks that have waited too long, and names the ranks that they are waiting for.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_STALL_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_STALL_H_

#include <optional>

#include "gradsync/v1/finding.pb.h"
#include "server/core/base/clock_types.h"
#include "server/core/state/event_outcome.h"
#include "server/core/state/rank.h"
#include "server/core/state/waits.h"

namespace gradsync::server {

// How long a wait may last before it is warned of. Unless the job has set a time, that is five
// usual steps, but at least 10 s, or 60 s until the job is `under_way`.
Duration StallWarningTime(Duration usual_step, bool under_way, const v1::Settings& settings);

// Warns when a wait has lasted for `warning`, and again each time that the wait has grown sixfold.
// Stops the job at the waiting rank's timeout. Shortly before either, asks the late ranks for their
// stacks.
class StallDetector {
 public:
  // To be called on each tick. O(ranks).
  void Check(const Waits& waits, Duration warning, const v1::Settings& settings, Roster& roster,
             Time now, EventOutcome& outcome);

 private:
  int warnings_ = 0;  // How many warnings the present stall has had.
  std::optional<Time> asked_for_stacks_;
};

// The stop for a transport failure that nothing else explains.
v1::Finding TransportStall(const Roster& roster, Time now);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_STALL_H_
