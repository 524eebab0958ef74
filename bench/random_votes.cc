// Runs RandomVote for a million seeds. `scripts/test long` builds it with optimisation.
#include <cstdint>
#include <iostream>
#include <string>

#include "tests/client/vote/random_vote.h"

int main() {
  constexpr std::uint32_t kSeeds = 1'000'000;
  int deaths = 0;
  int obstacles = 0;
  for (std::uint32_t seed = 0; seed < kSeeds; ++seed) {
    gradsync::internal::RandomVote vote(seed);
    if (const std::string problems = vote.Run(); !problems.empty()) {
      std::cerr << "seed " << seed << ": " << problems << '\n';
      return 1;
    }
    deaths += vote.had_death() ? 1 : 0;
    obstacles += vote.had_obstacle() ? 1 : 0;
  }
  std::cout << kSeeds << " schedules, " << deaths << " with deaths and " << obstacles
            << " with a mismatch or a stop: none wrong or stuck\n";
  return 0;
}
