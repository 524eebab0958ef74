// Turns the non-finite flags that packing raises into observations of NaN and infinity, by step.
#ifndef GRADSYNC_CLIENT_OBSERVE_NON_FINITE_TRACKER_H_
#define GRADSYNC_CLIENT_OBSERVE_NON_FINITE_TRACKER_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "client/transport/transport.h"
#include "gradsync/v1/model.pb.h"
#include "gradsync/v1/observation.pb.h"

namespace gradsync::internal {

// With a scaled loss, overflow is routine until it has lasted this many steps in a row. A loss
// scaler halves its scale at each overflow, so by then it has tried every scale.
inline constexpr std::uint32_t kRoutineOverflowSteps = 128;

// A step whose gradients were not finite.
struct BadStep {
  v1::NonFinite observation;  // Without its group and model.
  bool is_routine;            // An overflow that a loss scaler is expected to deal with.
};

// Counts one model's bad steps in a row. Of such a run, only the first step that is not routine may
// be printed, and the others are marked `quiet`.
class BadStepRun {
 public:
  // Whether `step` or a later one has been added.
  [[nodiscard]] bool Covers(std::uint64_t step) const { return last_ && step <= *last_; }
  // Adds a step that is not covered yet. `parameters` are the names of its bad gradients.
  BadStep Add(std::uint64_t step, bool loss_scaled, std::span<const std::string> parameters);

 private:
  std::optional<std::uint64_t> last_;
  std::uint32_t length_ = 0;
  bool is_reported_ = false;
};

// Serves one declaration of a parameter set, and has one flag for each parameter.
//
// Packing raises a flag by storing the current *mark* in it, and each backward has a mark of its
// own. So a flag that a GPU raises several steps after the host queued the packing still says which
// step it belongs to, or that its backward was abandoned.
class NonFiniteTracker {
 public:
  // With null `flags`, the tracker is off and packing checks nothing.
  NonFiniteTracker(NonFiniteFlags flags, std::size_t count)
      : flags_(std::move(flags)), count_(flags_ ? count : 0) {}

  [[nodiscard]] bool is_on() const { return flags_ != nullptr; }
  [[nodiscard]] std::uint32_t* flag(std::size_t parameter) const {
    return is_on() ? flags_.get() + parameter : nullptr;
  }
  [[nodiscard]] std::uint32_t mark() const { return is_on() ? mark_ : 0; }

  // Raises a flag in host memory as packing would. The tracker must be on.
  void Raise(std::size_t parameter) { flags_.get()[parameter] = mark_; }

  // Records that what was packed under the current mark went into the step numbered `step`.
  void Commit(std::uint64_t step, bool loss_scaled);
  void NextMark();

  // Clears the flags, and returns the steps that raised them, oldest first. Each names its
  // parameters in `arrival_order`, followed by those that are not in that list.
  std::vector<BadStep> Collect(const v1::Parameters& parameters,
                               std::span<const std::uint32_t> arrival_order);

 private:
  struct CommittedStep {
    std::uint64_t number;
    bool loss_scaled;
  };

  NonFiniteFlags flags_;
  std::size_t count_;
  std::uint32_t mark_ = 1;
  std::map<std::uint32_t, CommittedStep> committed_;  // The last few, by mark.
  BadStepRun run_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_OBSERVE_NON_FINITE_TRACKER_H_
