// How long each member worked in a step, and how long the members waited for the slowest, which the
// verdict tells them.
#ifndef GRADSYNC_SERVER_CORE_DECIDE_STEP_TIMES_H_
#define GRADSYNC_SERVER_CORE_DECIDE_STEP_TIMES_H_

#include <array>
#include <cstdint>

#include "gradsync/v1/operation.pb.h"
#include "server/core/decide/step_record.h"

namespace gradsync::server {

// Microseconds of input, forward, backward and optimizer, in that order.
using ByPhase = std::array<double, 4>;

// The phases as the member measured them.
ByPhase MeasuredPhasesOf(const v1::PhaseTimes& times);

// The phases as they would be if the member never had to wait for another. A DataLoader's workers
// prefetch during such waits, which hides how slow they are. So the measured wait for the loader is
// replaced by the time that its workers need beyond the rest of the step.
ByPhase PhasesOf(const v1::PhaseTimes& times);

// The sum of the phases. At least 1, so that it can be divided by.
double Total(const ByPhase& phases);

// Collects each member's times from its first report. `operations` are steps and follows.
StepTimesRecord CollectTimes(Operations operations);

// Works out `Verdict.wait_us` for the steps of one group.
class WaitEstimator {
 public:
  // Returns how long the average member waited for the slowest, in microseconds. Zero if some
  // member's times are missing, and for the first complete step, which includes start-up.
  std::uint64_t Observe(const StepTimesRecord& times);

 private:
  bool started_ = false;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DECIDE_STEP_TIMES_H_
