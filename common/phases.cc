#include "common/phases.h"

#include <algorithm>
#include <numeric>

namespace gradsync {

ByPhase MeasuredPhasesOf(const v1::PhaseTimes& times) {
  return {static_cast<double>(times.input_us()), static_cast<double>(times.forward_us()),
          static_cast<double>(times.backward_us()), static_cast<double>(times.optimizer_us())};
}

double Total(const ByPhase& phases) {
  return std::max(std::reduce(phases.begin(), phases.end()), 1.0);
}

ByPhase PhasesOf(const v1::PhaseTimes& times) {
  ByPhase phases = MeasuredPhasesOf(times);
  phases[0] -= std::min(phases[0], static_cast<double>(times.loader_wait_us()));
  phases[0] += std::max(0.0, static_cast<double>(times.loader_us()) - Total(phases));
  return phases;
}

std::uint64_t MeanWait(double total_work, double longest_work, std::uint32_t members) {
  constexpr double kLongestWait = 1e15;
  const double wait = longest_work - (total_work / members);
  return wait > 0 ? static_cast<std::uint64_t>(std::min(wait, kLongestWait)) : 0;
}

}  // namespace gradsync
