// Feeds the straggler detector with simulated step times from a seed. Used by straggler_sim.cc and
// by the detector's tests.
#ifndef GRADSYNC_BENCH_STRAGGLER_SIMULATION_H_
#define GRADSYNC_BENCH_STRAGGLER_SIMULATION_H_

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

#include "server/core/detectors/straggler.h"

namespace gradsync::server {

class StragglerSimulation {
 public:
  // Input, forward, backward and optimizer, in microseconds.
  using Phases = std::array<double, 4>;
  static constexpr Phases kUsualStep = {10e3, 30e3, 50e3, 10e3};

  StragglerSimulation(std::uint32_t size, std::uint64_t seed)
      : roster_(size), ranks_(size), times_(size), random_(seed) {
    std::iota(ranks_.begin(), ranks_.end(), 0);
    for (const std::uint32_t rank : ranks_) {
      roster_[rank].process.set_rank(rank);
      pointers_.push_back(&times_[rank]);
    }
  }

  // A random number between 0 and 1, exclusive.
  double Uniform() { return (static_cast<double>(random_() >> 11U) + 0.5) * 0x1p-53; }

  // A random factor around 1. Follows Student's t with two degrees of freedom, whose variance is
  // infinite, scaled to a mean absolute deviation of 5%. One draw in a hundred is off by more than
  // 35%.
  double Noise() {
    const double u = Uniform();
    return std::max(1 + (0.05 * (u - 0.5) / std::sqrt(u * (1 - u))), 0.2);
  }

  // Simulates a step of 100 ms. `disturb` may change each rank's phases before noise is applied.
  void Step(const std::function<void(std::uint32_t, Phases&)>& disturb = {}) {
    for (const std::uint32_t rank : ranks_) {
      Phases phases = kUsualStep;
      if (disturb) disturb(rank, phases);
      const double noise = Noise();
      const auto noisy = [&](double time) { return static_cast<std::uint64_t>(time * noise); };
      times_[rank].set_input_us(noisy(phases[0]));
      times_[rank].set_forward_us(noisy(phases[1]));
      times_[rank].set_backward_us(noisy(phases[2]));
      times_[rank].set_optimizer_us(noisy(phases[3]));
    }
    detector_.Observe(pointers_, ranks_, roster_, findings_);
  }

  // From now on, `rank` reports this much time without a CPU in each step.
  void Starve(std::uint32_t rank, std::uint64_t microseconds) {
    times_[rank].set_starved_us(microseconds);
  }
  const std::vector<FindingDraft>& findings() const { return findings_; }

  std::vector<v1::Finding> Warnings() const {
    std::vector<v1::Finding> warnings;
    for (const FindingDraft& draft : findings_) {
      if (draft.finding.severity() == v1::SEVERITY_WARNING) warnings.push_back(draft.finding);
    }
    return warnings;
  }

  // Runs some healthy steps, and then makes one rank 10% slower. Returns how many steps it took to
  // blame that rank alone, or zero if that did not happen within `limit`.
  int StepsToName(int limit) {
    for (auto healthy = static_cast<int>(Uniform() * 20); healthy >= 0; --healthy) Step();
    const auto slow = static_cast<std::uint32_t>(Uniform() * static_cast<double>(ranks_.size()));
    for (int step = 1; step <= limit; ++step) {
      Step([&](std::uint32_t rank, Phases& phases) { phases[1] += rank == slow ? 10e3 : 0; });
      const std::vector<v1::Finding> warnings = Warnings();
      if (warnings.empty()) continue;
      const auto& culprits = warnings.front().culprits();
      return culprits.size() == 1 && culprits[0].rank() == slow ? step : 0;
    }
    return 0;
  }

 private:
  Roster roster_;
  std::vector<std::uint32_t> ranks_;
  std::vector<v1::PhaseTimes> times_;
  std::vector<const v1::PhaseTimes*> pointers_;
  std::mt19937_64 random_;
  StragglerDetector detector_;
  std::vector<FindingDraft> findings_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_BENCH_STRAGGLER_SIMULATION_H_
