#include "server/core/detectors/straggler.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <functional>
#include <limits>
#include <numeric>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/rank_text.h"
#include "server/core/findings/evidence.h"

namespace gradsync::server {
namespace {

// A member's score in a step is the logarithm of the ratio of its work to the others', clamped to
// this bound.
constexpr double kScoreBound = 0.2;
// A streak lasts for as long as its mean score stays above this allowance.
constexpr double kAllowance = 0.04;
// A member is blamed only when the sum of its streak's scores, less the allowance for each, has
// reached this.
constexpr double kLeastLead = 1.2;
// The square of the z-value that a streak must reach. It grows with the group, because more members
// give more chances of a false alarm.
double Significance(std::size_t members) { return 28 + (2 * std::log(members)); }

// A member is blamed only if it is slower by this ratio and by this many microseconds a step, and
// has been for this long.
constexpr double kLeastRatio = 0.05;
constexpr double kLeastExcessUs = 3e3;
constexpr double kLeastSpanUs = 3e6;
// A member that lacks a CPU is given longer, because a busy host's scheduler can favour some ranks
// for many seconds, and then others.
constexpr double kLeastStarvedSpanUs = 60e6;

// A blamed member has recovered once its scores have fallen this far short of the allowance.
constexpr double kRecovery = 1.5;

constexpr std::size_t kWindowSteps = 100;
constexpr double kNotableImbalance = 0.15;
constexpr double kNotableSlowdown = 1.3;

constexpr std::uint64_t kLoaderSteps = 30;
// A job is bound by its input if even its quickest loader needs this share of a step.
constexpr double kInputBoundShare = 0.9;

constexpr auto kPhaseNames = std::to_array({"input", "forward", "backward", "optimizer"});

double LowerMedian(std::vector<double>& values) {
  const auto middle = values.begin() + ((std::ssize(values) - 1) / 2);
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

std::string DescribeMicroseconds(double microseconds) {
  return microseconds < 1e6 ? absl::StrFormat("%.0f ms", microseconds / 1e3)
                            : absl::StrFormat("%.1f s", microseconds / 1e6);
}

// Gives every member the longest forward and the longest backward, so that only the other phases
// can make a member slower than the rest.
std::vector<v1::PhaseTimes> WithEqualComputation(std::span<const v1::PhaseTimes* const> times) {
  const auto forward = std::ranges::max(times, {}, &v1::PhaseTimes::forward_us)->forward_us();
  const auto backward = std::ranges::max(times, {}, &v1::PhaseTimes::backward_us)->backward_us();
  std::vector<v1::PhaseTimes> levelled;
  for (const v1::PhaseTimes* own : times) {
    levelled.emplace_back(*own).set_forward_us(forward);
    levelled.back().set_backward_us(backward);
  }
  return levelled;
}

const char* Advice(std::size_t phase, bool starved) {
  if (starved) {
    return "For much of that time it was ready to run but had no CPU. Look for other processes on "
           "its host, too many threads or loader workers, or a CPU limit.";
  }
  if (phase == 0) {
    return "That phase is all that lies outside forward, backward and the optimizer. Look at its "
           "data loading, and at work that only it does, such as logging.";
  }
  return "Look for larger inputs on it, and for a throttled, shared or faulty device.";
}

FindingDraft Note(std::string summary, const Ranks& culprits, std::string advice,
                  const Roster& roster, std::string fold_key, bool quiet) {
  v1::Finding finding = NewFinding(v1::FINDING_KIND_STRAGGLER, v1::SEVERITY_NOTE,
                                   std::move(summary), culprits, roster);
  finding.set_advice(std::move(advice));
  return {std::move(finding), std::move(fold_key), /*adjustable=*/false, quiet};
}

}  // namespace

bool StragglerDetector::Streak::Matters() const {
  return bounded_excess >= kLeastRatio * typical &&
         bounded_excess >= kLeastExcessUs * static_cast<double>(steps);
}

std::size_t StragglerDetector::Streak::SlowPhase() const {
  return std::ranges::max_element(phase_excess) - phase_excess.begin();
}

void StragglerDetector::Observe(std::span<const v1::PhaseTimes* const> times,
                                std::span<const std::uint32_t> ranks, const Roster& roster,
                                std::vector<FindingDraft>& findings) {
  // The first step's times are those of start-up.
  if (times.size() < 2 || !std::exchange(started_, true)) return;
  members_.resize(times.size());
  std::vector<v1::PhaseTimes> levelled;
  std::vector<const v1::PhaseTimes*> levelled_by_member;
  if (std::ranges::any_of(times, &v1::PhaseTimes::uneven_load)) {
    levelled = WithEqualComputation(times);
    for (const v1::PhaseTimes& own : levelled) levelled_by_member.push_back(&own);
    times = levelled_by_member;
  }
  work_.clear();
  Step step{};
  for (const v1::PhaseTimes* own : times) {
    const ByPhase phases = PhasesOf(*own);
    work_.push_back(Total(phases));
    for (std::size_t phase = 0; phase < phases.size(); ++phase) step.phases[phase] += phases[phase];
    step.starved += static_cast<double>(own->starved_us());
  }
  scratch_ = work_;
  step.typical = LowerMedian(scratch_);
  middle_ = std::sqrt(
      step.typical * *std::min_element(scratch_.begin() + (std::ssize(work_) / 2), scratch_.end()));
  Score();

  Ranks recovered;
  for (std::size_t index = 0; index < members_.size(); ++index) {
    Member& member = members_[index];
    if (!member.blamed) {
      Extend(index, *times[index], step);
      continue;
    }
    member.recovery = std::max(0.0, member.recovery + kAllowance - scores_[index]);
    if (member.recovery < kRecovery) continue;
    member = {};
    recovered.push_back(ranks[index]);
  }
  Blame(ranks, roster, findings);
  JudgeLoaders(times, roster, findings);
  if (!recovered.empty()) {
    std::ranges::sort(recovered);
    findings.push_back(
        Note(absl::StrCat(NameRanks(recovered), recovered.size() == 1 ? " has" : " have",
                          " recovered: the ranks keep pace again."),
             recovered, "", roster, "recovered " + FormatRankSet(recovered), false));
  }

  const auto slowest = std::ranges::max_element(work_);
  const auto size = static_cast<double>(work_.size());
  ++members_[slowest - work_.begin()].slowest_in_window;
  window_.typical.push_back(step.typical);
  window_.imbalance += *slowest - step.typical;
  for (std::size_t phase = 0; phase < step.phases.size(); ++phase) {
    window_.phases[phase] += step.phases[phase] / size;
  }
  if (window_.typical.size() == kWindowSteps) JudgeWindow(roster, findings);
}

// The scores of a step add up to zero. So noise that is alike on all members gives each member a
// mean score of zero, however skewed the noise is.
void StragglerDetector::Score() {
  const auto size = static_cast<double>(work_.size());
  // Two members lie on either side of their median, so each shows only half of their difference.
  const double bound = work_.size() == 2 ? kScoreBound / 2 : kScoreBound;
  scores_.clear();
  for (const double work : work_) {
    scores_.push_back(std::clamp(std::log(work / middle_), -bound, bound));
  }
  const double mean = std::reduce(scores_.begin(), scores_.end()) / size;
  for (double& score : scores_) score = (score - mean) * size / (size - 1);
}

void StragglerDetector::Extend(std::size_t member, const v1::PhaseTimes& times, const Step& step) {
  Streak& streak = members_[member].streak;
  const double score = scores_[member];
  if (streak.lead + score <= kAllowance) {
    if (streak.steps > 0) streak = {};
    return;
  }
  streak.lead += score - kAllowance;
  streak.score += score;
  streak.squares += score * score;
  ++streak.steps;

  const double bound = 4 * step.typical;
  const auto others = static_cast<double>(members_.size() - 1);
  const auto over_others = [&](double own, double all) {
    return std::clamp(own - ((all - own) / others), -bound, bound);
  };
  streak.typical += step.typical;
  streak.excess += work_[member] - step.typical;
  streak.bounded_excess += std::min(work_[member] - step.typical, bound);
  streak.starved_excess += over_others(static_cast<double>(times.starved_us()), step.starved);
  const ByPhase phases = PhasesOf(times);
  for (std::size_t phase = 0; phase < phases.size(); ++phase) {
    streak.phase_excess[phase] += over_others(phases[phase], step.phases[phase]);
  }
}

void StragglerDetector::Blame(std::span<const std::uint32_t> ranks, const Roster& roster,
                              std::vector<FindingDraft>& findings) {
  const double significance = Significance(members_.size());
  const auto is_suspect = [](const Streak& streak, double level) {
    return streak.lead >= kLeastLead && streak.score * streak.score >= level * streak.squares;
  };
  const Member* proven = nullptr;
  for (Member& member : members_) {
    const Streak& streak = member.streak;
    if (member.blamed || !is_suspect(streak, significance)) continue;
    const double span = streak.typical + streak.excess;
    if (span < (streak.IsStarved() ? kLeastStarvedSpanUs : kLeastSpanUs)) continue;
    if (streak.Matters()) {
      proven = &member;
    } else {
      // Start afresh, or this long and harmless streak would dilute a real slowdown later.
      member.streak = {};
    }
  }
  if (proven == nullptr) return;

  // Ranks that slow down together, such as those of one host, share a finding.
  const Streak streak = proven->streak;
  const std::size_t phase = streak.SlowPhase();
  Ranks slow;
  Ranks others;
  for (std::size_t index = 0; index < members_.size(); ++index) {
    Member& member = members_[index];
    if (member.blamed) continue;
    member.blamed = is_suspect(member.streak, significance / 2) && member.streak.Matters() &&
                    member.streak.SlowPhase() == phase;
    (member.blamed ? slow : others).push_back(ranks[index]);
  }
  std::ranges::sort(slow);
  std::ranges::sort(others);

  const auto steps = static_cast<double>(streak.steps);
  v1::Finding finding = NewFinding(
      v1::FINDING_KIND_STRAGGLER, v1::SEVERITY_WARNING,
      absl::StrFormat("%s %s %.0f%% slower than the others, in the %s phase. That costs the job %s "
                      "a step.",
                      NameRanks(slow), slow.size() == 1 ? "is" : "are",
                      100 * streak.excess / streak.typical, kPhaseNames[phase],
                      DescribeMicroseconds(streak.excess / steps)),
      slow, roster);
  AddEvidence(others,
              absl::StrCat(DescribeMicroseconds(streak.typical / steps), " of work a step, then ",
                           DescribeMicroseconds(streak.excess), " of waiting over the last ",
                           Count(streak.steps, "step")),
              finding);
  AddEvidence(slow,
              DescribeMicroseconds((streak.typical + streak.excess) / steps) + " of work a step",
              finding);
  finding.set_advice(Advice(phase, streak.IsStarved()));
  findings.push_back({std::move(finding), absl::StrCat(FormatRankSet(slow), "/", phase)});
}

void StragglerDetector::JudgeLoaders(std::span<const v1::PhaseTimes* const> times,
                                     const Roster& roster, std::vector<FindingDraft>& findings) {
  if (input_bound_) return;
  double quickest_loader = std::numeric_limits<double>::max();
  double least_work = std::numeric_limits<double>::max();
  double most_work = 0;
  for (const v1::PhaseTimes* own : times) {
    quickest_loader = std::min(quickest_loader, static_cast<double>(own->loader_us()));
    least_work = std::min(least_work, Total(MeasuredPhasesOf(*own)));
    most_work = std::max(most_work, Total(MeasuredPhasesOf(*own)));
  }
  loaders_.quickest += quickest_loader;
  loaders_.slowest_member += std::ranges::max(work_);
  loaders_.lag += most_work - least_work;
  if (++loaders_.steps < kLoaderSteps || loaders_.slowest_member < kLeastSpanUs) return;

  const Loaders seen = std::exchange(loaders_, {});
  input_bound_ = seen.quickest >= kInputBoundShare * seen.slowest_member;
  if (!input_bound_) return;
  // Print the note only if ranks wait for each other, since people would then go looking for a slow
  // rank.
  const bool has_lag = seen.lag >= kNotableImbalance * seen.slowest_member;
  findings.push_back(
      Note(absl::StrCat("the job is bound by its input: every rank's DataLoader needs ",
                        DescribeMicroseconds(seen.quickest / static_cast<double>(seen.steps)),
                        " or more for a step's batches."),
           {}, "No rank is to blame. Give every loader more workers, faster storage or less to do.",
           roster, "input", /*quiet=*/!has_lag));
}

void StragglerDetector::JudgeWindow(const Roster& roster, std::vector<FindingDraft>& findings) {
  Window window = std::exchange(window_, {});
  const double typical = LowerMedian(window.typical);
  const double imbalance = window.imbalance / kWindowSteps;
  std::uint32_t most_often = 0;
  bool any_blamed = false;
  for (Member& member : members_) {
    most_often = std::max(most_often, std::exchange(member.slowest_in_window, 0));
    any_blamed |= member.blamed;
  }

  const bool rotating = !any_blamed && most_often <= kWindowSteps * 7 / 10 &&
                        imbalance >= std::max(kNotableImbalance * typical, kLeastExcessUs);
  if (rotating && !std::exchange(rotating_, true)) {
    findings.push_back(
        Note(absl::StrFormat("the ranks take turns to be slow. Waiting for the slowest costs the "
                             "job %s a step, on top of %s of work.",
                             DescribeMicroseconds(imbalance), DescribeMicroseconds(typical)),
             {},
             "No rank is to blame. Uneven sequence lengths and garbage collection are the usual "
             "causes: batch by length, and collect on all ranks at the same steps.",
             roster, "rotating", true));
  }

  if (best_typical_ == 0 || typical < best_typical_) {
    best_typical_ = typical;
    best_phases_ = window.phases;
  }
  const bool slowed = typical >= kNotableSlowdown * best_typical_ + kLeastExcessUs;
  if (!std::exchange(slowed_, slowed) && slowed) {
    ByPhase growth;
    std::ranges::transform(window.phases, best_phases_, growth.begin(), std::minus());
    findings.push_back(Note(
        absl::StrFormat("the whole job has slowed down, from %s to %s of work a step, most of "
                        "all in the %s phase.",
                        DescribeMicroseconds(best_typical_), DescribeMicroseconds(typical),
                        kPhaseNames[std::ranges::max_element(growth) - growth.begin()]),
        {}, "No rank is to blame. Look at what they share, such as storage, or at larger inputs.",
        roster, "slowed", true));
  }
}

}  // namespace gradsync::server
