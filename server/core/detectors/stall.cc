#include "server/core/detectors/stall.h"

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/policy.h"
#include "common/rank_text.h"
#include "server/core/detectors/rank_silent.h"
#include "server/core/findings/descriptions.h"
#include "server/core/findings/evidence.h"

namespace gradsync::server {
namespace {

using For = Waiting::For;

constexpr Duration kLeastStallWarning = std::chrono::seconds(10);
constexpr int kStepsBeforeStallWarning = 5;
// During start-up, a rank that downloads or compiles keeps the others waiting for longer than any
// step will.
constexpr Duration kStartUpStallWarning = std::chrono::seconds(60);

constexpr int kGrowthBetweenWarnings = 6;
// Stacks are asked for this long before a finding is due. The finding then waits for them for at
// most as long again.
constexpr Duration kStackLead = std::chrono::milliseconds(450);
constexpr std::size_t kMaxStacks = 8;

Duration TimeoutOf(const Waiting& waiting) {
  return waiting.membership.group->timeout(waiting.membership.member);
}

// The wait for which a warning or a stop is due next.
struct Due {
  const Waiting* waiting = nullptr;
  Duration in = Duration::max();  // Negative once overdue.
  bool stop = false;
};

// Where a wait leads: the waiting rank waits for others, which may be waiting in turn.
struct Chain {
  std::set<std::uint32_t> involved;
  Ranks culprits;  // The ranks at the end of the chain, ascending.
  // Set if the chain ends at ranks that wait only for the transport.
  const Waiting* transfer = nullptr;
  bool cycle = false;
};

Chain TraceWaits(const Waiting& first, const Waits& waits, const Roster& roster) {
  Chain chain;
  std::set<std::uint32_t> awaited;
  std::set<const Group*> searched;
  std::vector<const Waiting*> frontier{&first};
  chain.involved.insert(first.membership.group->ranks()[first.membership.member]);
  while (!frontier.empty()) {
    const Waiting& waiting = *frontier.back();
    frontier.pop_back();
    const Group& group = *waiting.membership.group;
    if (waiting.what == For::kTensors && chain.transfer == nullptr) chain.transfer = &waiting;
    if (waiting.what == For::kMembers) {
      if (!searched.insert(&group).second) continue;
      chain.involved.insert(group.ranks().begin(), group.ranks().end());
    }
    for (const std::uint32_t rank : waiting.Awaited()) {
      if (!awaited.insert(rank).second) continue;
      const std::optional<Waiting>& next = waits[rank];
      if (next && next->blocked) {
        frontier.push_back(&*next);
      } else {
        chain.culprits.push_back(rank);
      }
    }
  }
  chain.involved.insert(awaited.begin(), awaited.end());

  if (!chain.culprits.empty()) {
    chain.transfer = nullptr;
  } else if (chain.transfer != nullptr) {
    // No rank is late. Blame the parties to the transfer that are not waiting themselves, since
    // they may be what delays the tensors.
    const v1::Wait& wait = *chain.transfer->reported;
    const Membership& membership = chain.transfer->membership;
    Ranks parties = membership.group->ranks();
    if (wait.transfer().has_peer()) parties = {parties[membership.member], wait.transfer().peer()};
    for (const std::uint32_t rank : parties) {
      chain.involved.insert(rank);
      if (!waits[rank] && !roster[rank].left()) chain.culprits.push_back(rank);
    }
  } else {
    chain.cycle = true;
    chain.culprits.assign(awaited.begin(), awaited.end());
  }
  std::ranges::sort(chain.culprits);
  return chain;
}

Ranks QuietAmong(const Ranks& ranks, const Roster& roster, Time now) {
  Ranks quiet;
  for (const std::uint32_t rank : ranks) {
    if (roster[rank].QuietFor(kMissedHeartbeats, now)) quiet.push_back(rank);
  }
  return quiet;
}

std::string StallAdvice(const Chain& chain, const Roster& roster) {
  if (chain.cycle) return "The ranks seem to wait for each other. Make their calls in one order.";
  if (chain.transfer != nullptr) {
    return chain.culprits.empty()
               ? "No rank is late. Check that their calls match, and the network between them."
               : "Check the network, and the GPU of each rank that is not waiting.";
  }
  if (chain.culprits.empty()) return "";
  if (!roster[chain.culprits.front()].connected) {
    return "It may be stuck before init_process_group, or on another address.";
  }
  if (AllWaitForDataLoaders(chain.culprits, roster)) {
    return "It is waiting for a batch from its DataLoader.";
  }
  return "Look at what holds it up there.";
}

v1::Finding Stall(const Due& due, const Chain& chain, const Roster& roster, Time now) {
  const Waiting& waiting = *due.waiting;
  const std::string summary =
      chain.transfer != nullptr
          ? absl::StrCat("all ranks have arrived at ", DescribeWait(*chain.transfer),
                         ", but the transport has been stuck for ",
                         DescribeDuration(chain.transfer->age), ".")
          : absl::StrCat("the job has waited ", DescribeDuration(waiting.age), " for ",
                         NameRanks(chain.culprits), " at ", DescribeWait(waiting), ".");
  v1::Finding finding =
      NewFinding(v1::FINDING_KIND_STALL, due.stop ? v1::SEVERITY_STOP : v1::SEVERITY_WARNING,
                 summary, chain.culprits, roster);
  Tally others;
  Tally late;
  for (const std::uint32_t index : chain.involved) {
    const Rank& rank = roster[index];
    if (!std::ranges::binary_search(chain.culprits, index)) {
      others.Add(index, DescribeRank(rank, now));
    } else {
      late.Add(index, absl::StrCat(DescribeRank(rank, now), "\n", rank.stack.value_or("")));
    }
  }
  others.AddTo(finding);
  late.AddTo(finding);
  finding.set_advice(StallAdvice(chain, roster));
  return finding;
}

// Stalls are repeats if they blame the same ranks at the same line of code.
std::string FoldKey(const Chain& chain, const Roster& roster) {
  const std::string stack =
      chain.culprits.empty() ? "" : roster[chain.culprits.front()].stack.value_or("");
  return absl::StrCat(FormatRankSet(chain.culprits), "/", stack.substr(0, stack.find('\n')));
}

// The earliest warning or stop among all waits. A stop that is about to be due comes before any
// warning. `next_warning` is the age at which a wait is warned of, if warnings are wanted.
Due NextDue(const Waits& waits, std::optional<Duration> next_warning) {
  Due due;
  for (const std::optional<Waiting>& waiting : waits) {
    if (!waiting) continue;
    if (const Duration in = TimeoutOf(*waiting) - waiting->age;
        waiting->blocked && (in < due.in || (in <= kStackLead && !due.stop))) {
      due = {&*waiting, in, true};
    }
    if (!next_warning || (due.stop && due.in <= kStackLead)) continue;
    if (const Duration in = *next_warning - waiting->age; in < due.in) due = {&*waiting, in, false};
  }
  return due;
}

// Returns the stop for ranks that have been silent for `limit`, if one has been awaited as long.
std::optional<v1::Finding> StopForSilence(const Waits& waits, Duration limit, const Roster& roster,
                                          Time now) {
  for (const std::optional<Waiting>& waiting : waits) {
    if (!waiting || !waiting->blocked || waiting->age < limit) continue;
    Ranks silent;
    for (const std::uint32_t rank : TraceWaits(*waiting, waits, roster).involved) {
      if (roster[rank].QuietFor(limit, now)) silent.push_back(rank);
    }
    if (silent.empty()) break;  // Tracing every wait would take quadratic time.
    return SilenceStop(silent, roster, now);
  }
  return std::nullopt;
}

}  // namespace

Duration StallWarningTime(Duration usual_step, bool under_way, const v1::Settings& settings) {
  return DurationOf(settings.stall_warning_ms(),
                    std::max(under_way ? kLeastStallWarning : kStartUpStallWarning,
                             kStepsBeforeStallWarning * usual_step));
}

void StallDetector::Check(const Waits& waits, Duration warning, const v1::Settings& settings,
                          Roster& roster, Time now, EventOutcome& outcome) {
  if (settings.silence_timeout_ms() > 0) {
    const Duration limit = std::max(DurationOf(settings.silence_timeout_ms(), {}), kSilenceWarning);
    if (auto stop = StopForSilence(waits, limit, roster, now)) {
      outcome.stop = std::move(stop);
      return;
    }
  }
  const auto is_stalled = [&](const auto& waiting) { return waiting && waiting->age >= warning; };
  if (std::ranges::none_of(waits, is_stalled)) warnings_ = 0;
  std::optional<Duration> next_warning = warning;
  for (int i = 0; i < warnings_; ++i) *next_warning *= kGrowthBetweenWarnings;
  const v1::Action action = ActionFor(settings, v1::FINDING_KIND_STALL);
  if (action == v1::ACTION_IGNORE) next_warning.reset();

  const Due due = NextDue(waits, next_warning);
  if (due.in > kStackLead) {
    asked_for_stacks_.reset();
    return;
  }
  const Chain chain = TraceWaits(*due.waiting, waits, roster);
  if (const Ranks quiet = QuietAmong(chain.culprits, roster, now); !quiet.empty()) {
    // SilenceDetector warns of silent ranks, so only the stop at the timeout is given here.
    if (due.stop && due.in <= Duration::zero()) outcome.stop = SilenceStop(quiet, roster, now);
    if (quiet.size() == chain.culprits.size() || due.stop) return;
  }

  Ranks traceable;
  for (const std::uint32_t rank : chain.culprits) {
    if (roster[rank].stream && traceable.size() < kMaxStacks) traceable.push_back(rank);
  }
  if (!asked_for_stacks_) {
    asked_for_stacks_ = now;
    for (Rank& rank : roster) rank.stack.reset();
    outcome.stack_requests = traceable;
  }
  const bool stacks_are_in = std::ranges::all_of(traceable, [&](std::uint32_t rank) {
    return roster[rank].stack || !roster[rank].has_stacks;
  });
  if (due.in > Duration::zero() || (!stacks_are_in && now - *asked_for_stacks_ < 2 * kStackLead)) {
    return;
  }
  asked_for_stacks_.reset();

  v1::Finding finding = Stall(due, chain, roster, now);
  if (due.stop) {
    absl::StrAppend(finding.mutable_advice(), " If it is merely slow, raise GRADSYNC_TIMEOUT.");
    outcome.stop = std::move(finding);
    return;
  }
  if (due.waiting->blocked && action != v1::ACTION_STOP) {
    absl::StrAppend(finding.mutable_advice(), " The job stops in ",
                    DescribeDuration(TimeoutOf(*due.waiting) - due.waiting->age),
                    " (GRADSYNC_TIMEOUT).");
  }
  outcome.findings.push_back({std::move(finding), warnings_ == 0 ? FoldKey(chain, roster) : ""});
  ++warnings_;
}

v1::Finding TransportStall(const Roster& roster, Time now) {
  Ranks failed;
  Ranks others;
  Tally seen;
  for (std::uint32_t rank = 0; rank < roster.size(); ++rank) {
    const std::optional<std::string>& error = roster[rank].transport_error;
    (error ? failed : others).push_back(rank);
    seen.Add(rank,
             error ? DescribeTransportFailure(roster[rank]) : DescribeRank(roster[rank], now));
  }
  if (const Ranks quiet = QuietAmong(others, roster, now); !quiet.empty()) {
    return SilenceStop(quiet, roster, now);
  }
  v1::Finding finding = NewFinding(v1::FINDING_KIND_STALL, v1::SEVERITY_STOP,
                                   absl::StrCat("moving tensors failed on ", NameRanks(failed),
                                                ", and no other failure explains it."),
                                   failed, roster);
  seen.AddTo(finding);
  finding.set_advice(
      "If a rank has not reached the same step, the transport timed out waiting for it. Otherwise "
      "start with the transport's own error, and check the network between the ranks.");
  return finding;
}

}  // namespace gradsync::server
