// How each member of a group spent its time, for operators: the last steps one by one, and an
// overview of the whole job in spans of several steps.
#ifndef GRADSYNC_SERVER_CORE_STATE_TIMELINE_H_
#define GRADSYNC_SERVER_CORE_STATE_TIMELINE_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "gradsync/v1/operation.pb.h"
#include "gradsync/v1/timeline.pb.h"
#include "server/core/base/clock_types.h"

namespace gradsync::server {

// Rounds a time for the admin service, whose fields have 32 bits and so end at 71 minutes.
std::uint32_t ClampMicroseconds(double microseconds);

// Adding a step costs O(members). Memory does not grow with the number of steps, and a larger group
// keeps fewer steps.
class Timeline {
 public:
  explicit Timeline(std::size_t members);

  // Adds the step that ended at `now`. `times` is by member, with null for a member that sent no
  // times. The first step is not recorded, because its start is unknown.
  void Add(std::uint64_t step, std::span<const v1::PhaseTimes* const> times, std::uint64_t wait_us,
           Time now);

  // Notes that steps are missing before the next, whose start is therefore unknown too.
  void Interrupt();

  // How many steps have been recorded.
  std::uint64_t steps() const { return steps_; }
  // Moving averages of a step's length and of the wait in it, over about the last ten steps.
  double step_us() const { return step_us_; }
  double wait_us() const { return wait_us_; }

  // Fills in `timeline.recent` and `timeline.overview`.
  void Describe(v1::Timeline& timeline) const;

 private:
  // One member's mean times over the steps of a span.
  struct Cell {
    std::array<float, 4> mean_us = {};  // Input, forward, backward and optimizer.
    std::uint32_t steps = 0;
  };

  // One or more consecutive steps.
  struct Span {
    void Absorb(const Span& later);
    void Describe(v1::StepSpan& span) const;

    std::uint64_t first_step = 0;
    std::uint64_t steps = 0;
    double total_us = 0;
    std::vector<Cell> cells;  // By member.
  };

  // When the overview is full, merges its spans in pairs, which doubles `steps_per_span_`.
  void AddToOverview(const Span& step);

  std::size_t recent_kept_;
  std::deque<Span> recent_;
  std::vector<Span> overview_;
  std::uint64_t steps_per_span_ = 1;
  std::uint64_t steps_ = 0;
  std::optional<Time> last_step_;
  bool starts_span_ = false;  // The next step follows a gap.
  double step_us_ = 0;
  double wait_us_ = 0;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_TIMELINE_H_
