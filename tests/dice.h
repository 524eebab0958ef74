// Seeded choices that are the same with every standard library.
#ifndef GRADSYNC_TESTS_DICE_H_
#define GRADSYNC_TESTS_DICE_H_

#include <cstddef>
#include <cstdint>
#include <random>

namespace gradsync {

class Dice {
 public:
  explicit Dice(std::uint32_t seed) : engine_(seed) {}
  std::uint32_t Below(std::size_t limit) { return engine_() % limit; }
  bool Percent(std::uint32_t chance) { return Below(100) < chance; }

 private:
  std::mt19937 engine_;
};

}  // namespace gradsync

#endif  // GRADSYNC_TESTS_DICE_H_
