// Sorts one parameter into a tier by how its gradient has behaved lately.
#ifndef GRADSYNC_SERVER_CORE_DECIDE_USAGE_H_
#define GRADSYNC_SERVER_CORE_DECIDE_USAGE_H_

#include <cstdint>

namespace gradsync::server {

// In launch order. Tiers never share a bucket.
enum class Tier : std::uint8_t {
  kCommon,      // Eager: every rank nearly always uses it.
  kOccasional,  // Eager, but behind the common ones, which it would otherwise hold up.
  kHeld,
  kDeferred,
};

// It takes clearly more use to enter a tier than to stay in it, so noise does not move a parameter.
class Usage {
 public:
  // What one step showed.
  struct Sample {
    bool used_by_any;
    bool used_by_all;
    bool frozen;
    bool late;
    bool repeated;
    bool sparse;
  };

  Usage() = default;
  // With a record that puts it in `tier`.
  explicit Usage(Tier tier);

  // Returns true if the step showed a change that should reach the plan without delay.
  bool Observe(const Sample& sample);

  Tier tier() const;

 private:
  // Moves between kCommon, kOccasional and kDeferred.
  void Reconsider();

  Tier frequency_ = Tier::kDeferred;
  // One bit for each of the last `samples_` steps, the latest lowest.
  std::uint32_t used_by_any_ = 0;
  std::uint32_t used_by_all_ = 0;
  std::uint32_t frozen_ = 0;
  int samples_ = 0;
  bool began_at_unfreeze_ = false;  // The record began when the parameter was unfrozen.

  bool repeated_ = false;
  std::uint32_t late_steps_left_ = 0;
  std::uint32_t last_hold_steps_ = 0;  // The length of its last spell of being held for lateness.
  std::uint32_t sparse_steps_left_ = 0;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DECIDE_USAGE_H_
