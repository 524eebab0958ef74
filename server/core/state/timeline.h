// Where a group's time went: its last steps one by one, and the whole job in spans that grow.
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

// The protocol's times fit 32 bits, which is 71 minutes.
std::uint32_t ClampMicroseconds(double microseconds);

// A step costs O(members). Memory does not grow with the steps: a larger group keeps fewer.
class Timeline {
 public:
  explicit Timeline(std::size_t members);

  // `times` is by member, with null for one that has none. The first step only starts the clock.
  void Add(std::uint64_t step, std::span<const v1::PhaseTimes* const> times, std::uint64_t wait_us,
           Time now);

  // Those that it has timed.
  std::uint64_t steps() const { return steps_; }
  // Means that favour the last few steps.
  double step_us() const { return step_us_; }
  double wait_us() const { return wait_us_; }

  // Fills in the spans.
  void Describe(v1::Timeline& timeline) const;

 private:
  struct Cell {
    std::array<float, 4> mean_us = {};  // In the order of PhaseTimes.
    std::uint32_t steps = 0;
  };

  struct Span {
    void Absorb(const Span& later);
    void Describe(v1::StepSpan& span) const;

    std::uint64_t first_step = 0;
    std::uint64_t steps = 0;
    double total_us = 0;
    std::vector<Cell> cells;  // By member.
  };

  void AddToOverview(const Span& step);

  std::size_t recent_kept_;
  std::deque<Span> recent_;
  std::vector<Span> overview_;
  std::uint64_t steps_per_span_ = 1;
  std::uint64_t steps_ = 0;
  std::optional<Time> last_step_;
  double step_us_ = 0;
  double wait_us_ = 0;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_TIMELINE_H_
