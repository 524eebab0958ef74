#include "server/core/detectors/deadlock.h"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/rank_text.h"
#include "server/core/detectors/rank_left.h"
#include "server/core/findings/descriptions.h"
#include "server/core/findings/evidence.h"

namespace gradsync::server {
namespace {

using For = Waiting::For;

// Caches Waiting::Awaited(). Ranks that wait in one group all wait for the same members, so they
// share one list, whose address callers can use as a key.
class AwaitedRanks {
 public:
  const Ranks& Of(const Waiting& waiting) {
    const bool shared = waiting.what == For::kMembers;
    const auto [entry, added] =
        known_.try_emplace(shared ? static_cast<const void*>(waiting.membership.group) : &waiting);
    if (added) entry->second = waiting.Awaited();
    return entry->second;
  }

 private:
  std::map<const void*, Ranks> known_;
};

// Removes from `stuck` each rank whose wait could be ended by ranks outside `stuck`, until no such
// rank is left. What remains is deadlocked.
void KeepDeadlocked(const Waits& waits, const Roster& roster, AwaitedRanks& awaited,
                    std::set<std::uint32_t>& stuck) {
  const auto is_stuck = [&](std::uint32_t rank) { return stuck.contains(rank); };
  const auto cannot_send = [&](std::uint32_t rank) {
    return is_stuck(rank) || roster[rank].left();
  };
  for (bool shrank = true; shrank;) {
    std::map<const Ranks*, bool> stays_blocked;
    Ranks released;
    for (const std::uint32_t rank : stuck) {
      const Waiting& waiting = *waits[rank];  // NOLINT(bugprone-unchecked-optional-access)
      const Ranks& ranks = awaited.Of(waiting);
      const auto [entry, added] = stays_blocked.try_emplace(&ranks);
      if (added) {
        entry->second = std::ranges::any_of(ranks, is_stuck) &&
                        (waiting.what != For::kAnyPeer || std::ranges::all_of(ranks, cannot_send));
      }
      if (!entry->second) released.push_back(rank);
    }
    for (const std::uint32_t rank : released) stuck.erase(rank);
    shrank = !released.empty();
  }
}

FindingDraft Deadlock(const std::set<std::uint32_t>& stuck, const Waits& waits,
                      AwaitedRanks& awaited, const Roster& roster) {
  Tally seen;
  Tally locations;
  std::set<std::uint32_t> needed;
  std::map<const Ranks*, std::string> named;
  bool any_transfer = false;
  for (const std::uint32_t rank : stuck) {
    const Waiting& waiting = *waits[rank];  // NOLINT(bugprone-unchecked-optional-access)
    const Ranks& ranks = awaited.Of(waiting);
    const auto [name, added] = named.try_emplace(&ranks);
    if (added) {
      Ranks sorted = ranks;
      std::ranges::sort(sorted);
      name->second = NameEveryRank(sorted);
      needed.insert(ranks.begin(), ranks.end());
    }
    any_transfer |= waiting.what != For::kMembers;
    seen.Add(rank, absl::StrCat("waiting for ", name->second, " at ", DescribeWait(waiting)));
    locations.Add(rank, waiting.what == For::kMembers
                            ? waiting.membership.group->name() + name->second
                            : absl::StrCat(rank));
  }
  // If more ranks wait at one operation than at any other, the rest are the likely cause. Otherwise
  // all are blamed. In both cases, only ranks that another waits for count.
  const std::vector<Tally::Entry> variants = locations.Entries();
  Ranks culprits = OddRanks(variants);
  if (variants.size() < 2 || variants[0].ranks.size() == variants[1].ranks.size()) {
    culprits.assign(stuck.begin(), stuck.end());
  }
  std::erase_if(culprits, [&](std::uint32_t rank) { return !needed.contains(rank); });
  Ranks others;
  std::ranges::set_difference(stuck, culprits, std::back_inserter(others));

  v1::Finding finding = NewFinding(
      v1::FINDING_KIND_OPERATION_MISMATCH, v1::SEVERITY_STOP,
      absl::StrCat(NameRanks(culprits), others.empty() ? "" : " and " + NameRanks(others),
                   " wait for each other: a deadlock."),
      culprits, roster);
  seen.AddTo(finding);
  finding.set_advice(any_transfer
                         ? "Each send needs a receive with the same tag and group. If two ranks "
                           "send to each other, let one receive first, or use isend and irecv."
                         : "Ranks that share several groups must use them in one order.");
  return {std::move(finding), "deadlock"};
}

}  // namespace

void DeadlockDetector::Check(const Waits& waits, const Roster& roster, Time now,
                             EventOutcome& outcome) {
  AwaitedRanks awaited;
  std::set<std::uint32_t> stuck;
  for (std::uint32_t rank = 0; rank < waits.size(); ++rank) {
    const std::optional<Waiting>& waiting = waits[rank];
    if (!waiting || waiting->what == For::kTensors || waiting->age < kDeadlockGrace) continue;
    if (waiting->certain) stuck.insert(rank);
    if (waiting->what == For::kMembers) continue;
    const Ranks& peers = awaited.Of(*waiting);
    const auto has_left = [&](std::uint32_t peer) { return roster[peer].left(); };
    if (!peers.empty() && std::ranges::all_of(peers, has_left)) {
      outcome.stop = RankLeft(peers.front(), roster, now);
      return;
    }
  }
  KeepDeadlocked(waits, roster, awaited, stuck);
  if (std::exchange(reported_, !stuck.empty()) || stuck.empty()) return;

  // The deadlock is proven. Add the ranks whose waits are still young, because they affect who is
  // in the minority.
  for (std::uint32_t rank = 0; rank < waits.size(); ++rank) {
    const std::optional<Waiting>& waiting = waits[rank];
    if (waiting && waiting->certain && waiting->what != For::kTensors) stuck.insert(rank);
  }
  KeepDeadlocked(waits, roster, awaited, stuck);
  outcome.findings.push_back(Deadlock(stuck, waits, awaited, roster));
}

}  // namespace gradsync::server
