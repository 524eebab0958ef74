// How long each member worked in a step, and how long the members waited for the slowest.
#ifndef GRADSYNC_SERVER_CORE_STATE_STEP_TIMES_H_
#define GRADSYNC_SERVER_CORE_STATE_STEP_TIMES_H_

#include <cstddef>
#include <cstdint>

#include "common/phases.h"
#include "gradsync/v1/operation.pb.h"
#include "server/core/state/step_record.h"

namespace gradsync::server {

// Collects each member's times from its first report. `operations` are steps and follows.
StepTimesRecord CollectTimes(Operations operations);

// The member that worked longest. Requires `times.complete`.
std::size_t SlowestMember(const StepTimesRecord& times);

// Works out the wait in each step of one group.
class WaitEstimator {
 public:
  // Returns how long the average member waited for the slowest, in microseconds. Zero if some
  // member's times are missing, and for the first complete step, which includes start-up.
  std::uint64_t Observe(const StepTimesRecord& times);

 private:
  bool started_ = false;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_STEP_TIMES_H_
