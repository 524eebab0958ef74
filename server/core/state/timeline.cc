#include "server/core/state/timeline.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <limits>
#include <utility>

namespace gradsync::server {
namespace {

constexpr std::size_t kRecentCells = 1U << 16U;
constexpr std::size_t kFewestRecentSteps = 8;
constexpr std::size_t kMostRecentSteps = 128;
constexpr std::uint64_t kStepsInPace = 10;

}  // namespace

std::uint32_t ClampMicroseconds(double microseconds) {
  return std::lround(std::min<double>(microseconds, std::numeric_limits<std::uint32_t>::max()));
}

Timeline::Timeline(std::size_t members)
    : recent_kept_(std::clamp(std::bit_floor(kRecentCells / members), kFewestRecentSteps,
                              kMostRecentSteps)) {}

void Timeline::Add(std::uint64_t step, std::span<const v1::PhaseTimes* const> times,
                   std::uint64_t wait_us, Time now) {
  now = std::max(now, last_step_.value_or(now));
  const std::optional<Time> before = std::exchange(last_step_, now);
  if (!before) return;
  Span span;
  if (recent_.size() == recent_kept_) {
    span = std::move(recent_.front());  // Reuses the memory of its cells.
    recent_.pop_front();
  }
  span.first_step = step;
  span.steps = 1;
  span.total_us = std::chrono::duration<double, std::micro>(now - *before).count();
  span.cells.assign(times.size(), {});
  for (std::size_t member = 0; member < times.size(); ++member) {
    const v1::PhaseTimes* own = times[member];
    if (own == nullptr) continue;
    span.cells[member] = {
        {static_cast<float>(own->input_us()), static_cast<float>(own->forward_us()),
         static_cast<float>(own->backward_us()), static_cast<float>(own->optimizer_us())},
        1};
  }
  const auto weight = static_cast<double>(std::min(++steps_, kStepsInPace));
  step_us_ += (span.total_us - step_us_) / weight;
  wait_us_ += (static_cast<double>(wait_us) - wait_us_) / weight;
  AddToOverview(recent_.emplace_back(std::move(span)));
}

void Timeline::Interrupt() {
  last_step_.reset();
  starts_span_ = true;
}

void Timeline::AddToOverview(const Span& step) {
  if (!std::exchange(starts_span_, false) && !overview_.empty() &&
      overview_.back().steps < steps_per_span_) {
    overview_.back().Absorb(step);
    return;
  }
  if (overview_.size() == recent_kept_ / 2) {
    std::vector<Span> halved;
    for (std::size_t index = 0; index < overview_.size(); index += 2) {
      halved.emplace_back(std::move(overview_[index])).Absorb(overview_[index + 1]);
    }
    overview_ = std::move(halved);
    steps_per_span_ *= 2;
  }
  overview_.push_back(step);
}

void Timeline::Span::Absorb(const Span& later) {
  steps += later.steps;
  total_us += later.total_us;
  for (std::size_t member = 0; member < cells.size(); ++member) {
    Cell& cell = cells[member];
    const Cell& added = later.cells[member];
    if (added.steps == 0) continue;
    cell.steps += added.steps;
    const float share = static_cast<float>(added.steps) / static_cast<float>(cell.steps);
    for (std::size_t phase = 0; phase < cell.mean_us.size(); ++phase) {
      cell.mean_us[phase] += (added.mean_us[phase] - cell.mean_us[phase]) * share;
    }
  }
}

void Timeline::Span::Describe(v1::StepSpan& span) const {
  span.set_first_step(first_step);
  span.set_steps(steps);
  span.set_step_us(ClampMicroseconds(total_us / static_cast<double>(steps)));
  for (const Cell& cell : cells) {
    span.add_input_us(ClampMicroseconds(cell.mean_us[0]));
    span.add_forward_us(ClampMicroseconds(cell.mean_us[1]));
    span.add_backward_us(ClampMicroseconds(cell.mean_us[2]));
    span.add_optimizer_us(ClampMicroseconds(cell.mean_us[3]));
  }
}

void Timeline::Describe(v1::Timeline& timeline) const {
  for (const Span& span : recent_) span.Describe(*timeline.add_recent());
  for (const Span& span : overview_) span.Describe(*timeline.add_overview());
}

}  // namespace gradsync::server
