#include "server/core/detectors/hang.h"

#include <algorithm>
#include <chrono>
#include <functional>
#include <numeric>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/policy.h"
#include "common/protocol.h"
#include "server/core/findings/descriptions.h"
#include "server/core/findings/evidence.h"

namespace gradsync::server {
namespace {

// A pause is suspect once it has lasted for these multiples of both the stall warning's time and
// the longest earlier pause.
constexpr int kStallWarningsPerHang = 4;
constexpr int kLongestPausesPerHang = 3;
// The stack of an endless loop keeps changing. So a pause is reported in spite of changing stacks
// once it has lasted this many times as long.
constexpr int kPatienceForMovingStacks = 10;
constexpr int kGrowthBetweenHangWarnings = 6;
constexpr int kSamplesPerHang = 16;
constexpr Duration kLongestWaitForStacks = std::chrono::seconds(1);

// Hashes the frames of the training thread alone, because other threads and a DataLoader's workers
// may keep moving during a hang. Their frames follow, indented, each under a heading. Never returns
// zero, which stands for "no sample".
std::size_t HashOfMainThread(std::string_view stack) {
  if (const std::size_t indent = stack.find("\n  "); indent != std::string_view::npos) {
    stack = stack.substr(0, stack.substr(0, indent).rfind('\n'));
  }
  return std::hash<std::string_view>()(stack) | 1U;
}

void AskAllForStacks(bool samples, Roster& roster, EventOutcome& outcome) {
  outcome.stacks_are_samples = samples;
  for (Rank& rank : roster) {
    rank.stack.reset();
    if (rank.has_stacks) outcome.stack_requests.push_back(rank.process.rank());
  }
}

}  // namespace

void HangDetector::Check(const Waits& waits, Duration stall_warning, bool under_way,
                         const v1::Settings& settings, Roster& roster, Time now,
                         EventOutcome& outcome) {
  Time last_progress;
  bool is_explained = false;  // Another detector knows why the job stands still.
  for (const Rank& rank : roster) {
    last_progress = std::max({last_progress, rank.last_progress, rank.awake_since});
    is_explained |= !rank.stream || rank.ended() || rank.QuietFor(kMissedHeartbeats, now) ||
                    waits[rank.process.rank()].has_value();
  }
  if (is_explained) last_progress = now;
  if (last_progress > pause_.since) {
    if (pause_.under_way) longest_pause_ = std::max(longest_pause_, last_progress - pause_.since);
    pause_ = {.since = last_progress, .under_way = under_way};
  }

  const Duration timeout = DurationOf(settings.hang_timeout_ms(), Duration::max());
  Duration warning =
      std::max({kStallWarningsPerHang * stall_warning, kLongestPausesPerHang * longest_pause_,
                kGrowthBetweenHangWarnings * pause_.warned_at});
  if (ActionFor(settings, v1::FINDING_KIND_STALL) == v1::ACTION_IGNORE) warning = Duration::max();
  const Duration due = std::min(warning, timeout);
  const Duration length = now - pause_.since;
  if (length < due / 2) return;

  if (!pause_.collecting_since) {
    SampleStacks(due / kSamplesPerHang, roster, now, outcome);
    const bool is_still = now - pause_.still_since.value_or(now) >= due / 2;
    if (length < due || !(is_still || (under_way && length / kPatienceForMovingStacks >= due)))
      return;
  }
  if (!CollectStacks(roster, now, outcome)) return;

  if (due == timeout) {
    outcome.stop = Hang(v1::SEVERITY_STOP, roster, now);
    return;
  }
  outcome.findings.push_back({Hang(v1::SEVERITY_WARNING, roster, now),
                              pause_.warned_at == Duration::zero() ? "hang" : ""});
  pause_ = {.since = pause_.since, .under_way = pause_.under_way, .warned_at = length};
}

void HangDetector::SampleStacks(Duration interval, Roster& roster, Time now,
                                EventOutcome& outcome) {
  if (!pause_.still_since) {
    pause_.still_since = now;
    pause_.stack_hashes.assign(roster.size(), 0);
  } else if (now - pause_.sampled < interval) {
    return;
  } else {
    for (const Rank& rank : roster) {
      if (!rank.stack) continue;
      const std::size_t hash = HashOfMainThread(*rank.stack);
      const std::size_t before = std::exchange(pause_.stack_hashes[rank.process.rank()], hash);
      if (before != 0 && before != hash) pause_.still_since = now;
    }
  }
  pause_.sampled = now;
  AskAllForStacks(/*samples=*/true, roster, outcome);
}

bool HangDetector::CollectStacks(Roster& roster, Time now, EventOutcome& outcome) {
  if (!pause_.collecting_since) {
    pause_.collecting_since = now;
    outcome.stack_requests.clear();
    AskAllForStacks(/*samples=*/false, roster, outcome);
  }
  return now - *pause_.collecting_since >= kLongestWaitForStacks ||
         std::ranges::all_of(roster,
                             [](const Rank& rank) { return rank.stack || !rank.has_stacks; });
}

v1::Finding HangDetector::Hang(v1::Severity severity, const Roster& roster, Time now) const {
  v1::Finding finding = NewFinding(
      v1::FINDING_KIND_STALL, severity,
      absl::StrCat("no rank has made progress for ", DescribeDuration(now - pause_.since),
                   ", and none is waiting for another."),
      {}, roster);
  Tally seen;
  for (const Rank& rank : roster) {
    seen.Add(rank.process.rank(),
             absl::StrCat(DescribeRank(rank, now), "\n", rank.stack.value_or("")));
  }
  seen.AddTo(finding);
  if (longest_pause_ >= 2 * kHeartbeatInterval) {
    AddEvidence({}, "the longest pause before this one took " + DescribeDuration(longest_pause_),
                finding);
  }
  Ranks all(roster.size());
  std::iota(all.begin(), all.end(), 0);
  finding.set_advice(absl::StrCat(
      AllWaitForDataLoaders(all, roster) ? "They are waiting for batches from their DataLoaders."
                                         : "Look at what holds them up there.",
      severity == v1::SEVERITY_STOP ? " If they are merely slow, raise GRADSYNC_TIMEOUT."
                                    : " If this pause ends, later ones like it count as usual."));
  return finding;
}

}  // namespace gradsync::server
