// How long a rank worked in a step, by phase, and how long the members waited for the slowest.
#ifndef GRADSYNC_COMMON_PHASES_H_
#define GRADSYNC_COMMON_PHASES_H_

#include <array>
#include <cstdint>

#include "gradsync/v1/operation.pb.h"

namespace gradsync {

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

// How long the average of `members` waited for the slowest, given the sum and the maximum of their
// Total()s. All times are in microseconds.
std::uint64_t MeanWait(double total_work, double longest_work, std::uint32_t members);

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_PHASES_H_
