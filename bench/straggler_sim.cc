// Measures how reliably the straggler detector names a rank that is 10% slower, and whether it
// warns during healthy steps. Exits with 1 if under 99% of runs name the rank within 100 steps, or
// if there is any false warning.
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <vector>

#include "bench/straggler_simulation.h"

int main() {
  using gradsync::server::StragglerSimulation;
  constexpr int kRuns = 1000;
  constexpr int kHealthySteps = 1'000'000;
  bool met = true;
  std::puts("ranks  named within 100 steps  median steps  warnings in a million healthy steps");
  for (const std::uint32_t ranks : {2, 3, 4, 8, 32, 128, 1024}) {
    std::vector<int> steps;
    for (int run = 0; run < kRuns; ++run) {
      const int needed = StragglerSimulation(ranks, (ranks * kRuns) + run).StepsToName(100);
      if (needed > 0) steps.push_back(needed);
    }
    std::ranges::sort(steps);
    StragglerSimulation healthy(ranks, ranks);
    for (int step = 0; step < kHealthySteps; ++step) healthy.Step();
    const std::size_t warnings = healthy.Warnings().size();
    std::printf("%5u  %14zu of %d  %12d  %35zu\n", ranks, steps.size(), kRuns,
                steps.empty() ? 0 : steps[steps.size() / 2], warnings);
    std::fflush(stdout);
    met &= steps.size() * 100 >= std::size_t{kRuns} * 99 && warnings == 0;
  }
  return met ? 0 : 1;
}
