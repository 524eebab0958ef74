#include "server/core/decide/step_times.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace gradsync::server {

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

StepTimesRecord CollectTimes(Operations operations) {
  StepTimesRecord times{.complete = true};
  times.by_member.reserve(operations.size());
  for (const v1::Operation* operation : operations) {
    const auto& reports = operation->step().reports();
    const bool timed = !reports.empty() && !reports[0].skipped() && reports[0].has_times();
    times.by_member.push_back(timed ? &reports[0].times() : nullptr);
    times.complete &= timed;
  }
  return times;
}

std::uint64_t WaitEstimator::Observe(const StepTimesRecord& times) {
  if (!times.complete || !std::exchange(started_, true)) return 0;
  std::vector<double> work;
  work.reserve(times.by_member.size());
  for (const v1::PhaseTimes* own : times.by_member) work.push_back(Total(PhasesOf(*own)));
  constexpr double kLongestWaitUs = 1e15;
  const double mean = std::reduce(work.begin(), work.end()) / static_cast<double>(work.size());
  return static_cast<std::uint64_t>(std::clamp(std::ranges::max(work) - mean, 0.0, kLongestWaitUs));
}

}  // namespace gradsync::server
