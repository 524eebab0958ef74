#include "server/core/state/step_times.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace gradsync::server {

StepTimesRecord CollectTimes(Operations operations) {
  StepTimesRecord times{.complete = true};
  times.by_member.reserve(operations.size());
  for (const v1::Operation* operation : operations) {
    const auto& reports =
        (operation == nullptr ? v1::Step::default_instance() : operation->step()).reports();
    const bool timed = !reports.empty() && !reports[0].skipped() && reports[0].has_times();
    times.by_member.push_back(timed ? &reports[0].times() : nullptr);
    times.complete &= timed;
  }
  return times;
}

std::size_t SlowestMember(const StepTimesRecord& times) {
  const auto work = [](const v1::PhaseTimes* own) { return Total(PhasesOf(*own)); };
  return std::ranges::max_element(times.by_member, {}, work) - times.by_member.begin();
}

std::uint64_t WaitEstimator::Observe(const StepTimesRecord& times) {
  if (!times.complete || !std::exchange(started_, true)) return 0;
  std::vector<double> work;
  work.reserve(times.by_member.size());
  for (const v1::PhaseTimes* own : times.by_member) work.push_back(Total(PhasesOf(*own)));
  return MeanWait(std::reduce(work.begin(), work.end()), std::ranges::max(work), work.size());
}

}  // namespace gradsync::server
