// Turns the packing pass's alarms into news of NaN and infinity.
#ifndef GRADSYNC_CLIENT_OBSERVE_NON_FINITE_TRACKER_H_
#define GRADSYNC_CLIENT_OBSERVE_NON_FINITE_TRACKER_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "client/transport/transport.h"
#include "gradsync/v1/model.pb.h"
#include "gradsync/v1/observation.pb.h"

namespace gradsync::internal {

// A loss scaler halves its scale at each overflow, so it has tried every scale by then.
inline constexpr std::uint32_t kRoutineOverflowSteps = 128;

// For one declaration of a set. Each backward packs under a mark of its own, so an alarm that a GPU
// raises steps later still says which step it belongs to, or that it belongs to none.
class NonFiniteTracker {
 public:
  // There is an alarm for each parameter. With no `alarms`, it watches nothing.
  NonFiniteTracker(NonFiniteFlags alarms, std::size_t count)
      : alarms_(std::move(alarms)), count_(alarms_ ? count : 0) {}

  [[nodiscard]] bool is_on() const { return alarms_ != nullptr; }
  [[nodiscard]] std::uint32_t* alarm(std::size_t parameter) const {
    return is_on() ? alarms_.get() + parameter : nullptr;
  }
  [[nodiscard]] std::uint32_t mark() const { return is_on() ? mark_ : 0; }

  // What has been packed under the current mark went into a step.
  void Commit(std::uint64_t step, bool loss_scaled);
  void NextMark();

  struct BadStep {
    v1::NonFinite seen;  // Without its group and model.
    bool is_routine;     // An overflow that a loss scaler is expected to deal with.
  };

  // Clears the alarms, and returns the steps that raised them, oldest first. `order` has some of
  // the parameters, as backward reaches them.
  std::vector<BadStep> Collect(const v1::Parameters& parameters,
                               std::span<const std::uint32_t> order);

 private:
  struct Step {
    std::uint64_t number;
    bool loss_scaled;
  };

  // Notes a step that was not finite, and judges whether it is news.
  BadStep Judge(const Step& step);

  NonFiniteFlags alarms_;
  std::size_t count_;
  std::uint32_t mark_ = 1;
  std::map<std::uint32_t, Step> committed_;  // The last few, by mark.
  std::optional<std::uint64_t> last_bad_step_;
  std::uint32_t bad_steps_ = 0;  // In a row.
  bool told_ = false;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_OBSERVE_NON_FINITE_TRACKER_H_
