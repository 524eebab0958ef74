// How quickly a group has been completing its operations. The thresholds for stalls and hangs scale
// with this pace.
#ifndef GRADSYNC_SERVER_CORE_STATE_PACE_H_
#define GRADSYNC_SERVER_CORE_STATE_PACE_H_

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "server/core/base/clock_types.h"

namespace gradsync::server {

class Pace {
 public:
  // Notes a completed operation. `step` says whether the operation was a step.
  void OnCompletion(bool step, Time now) {
    now = std::max(now, last_completion_);
    ++completions_;
    last_completion_ = now;
    if (!step) return;
    if (steps_ > 0) intervals_[(steps_ - 1) % intervals_.size()] = now - last_step_;
    ++steps_;
    last_step_ = now;
  }

  Time last_completion() const { return last_completion_; }
  std::optional<Time> last_step() const {
    return steps_ > 0 ? std::optional(last_step_) : std::nullopt;
  }

  // Whether start-up, with its downloads and compilations, is likely to be over.
  bool under_way() const { return steps_ >= 3 || completions_ >= 100; }

  // The median time between the last few steps. Zero until there have been two steps.
  Duration UsualStep() const {
    if (steps_ < 2) return {};
    auto longest_first = intervals_;
    std::ranges::sort(longest_first, std::greater());
    return longest_first[std::min<std::size_t>(steps_ - 1, longest_first.size()) / 2];
  }

 private:
  std::uint64_t completions_ = 0;
  std::uint64_t steps_ = 0;
  Time last_completion_;
  Time last_step_;
  std::array<Duration, 9> intervals_ = {};
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_PACE_H_
