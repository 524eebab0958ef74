#include "server/core/detectors/stall.h"

#include <algorithm>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/rank_set.h"
#include "server/core/detectors/evidence.h"
#include "server/core/detectors/rank_silent.h"

namespace gradsync::server {
namespace {

struct Absentees {
  std::set<std::uint32_t> all;    // That the group waits for, directly or through other groups.
  std::set<std::uint32_t> roots;  // Those that wait for nobody themselves.
};

Absentees FindAbsentees(const Group& stalled, const Roster& roster) {
  Absentees absentees;
  std::set<const Group*> visited{&stalled};
  std::vector<const Group*> frontier{&stalled};
  while (!frontier.empty()) {
    const Group& group = *frontier.back();
    frontier.pop_back();
    for (std::uint32_t member = 0; member < group.size(); ++member) {
      const std::uint32_t rank = group.ranks()[member];
      if (group.head(member) != nullptr || !absentees.all.insert(rank).second) continue;
      bool waits = false;
      for (const Seat& seat : roster[rank].seats) {
        if (seat.group->head(seat.member) == nullptr) continue;
        waits = true;
        if (visited.insert(seat.group).second) frontier.push_back(seat.group);
      }
      if (!waits) absentees.roots.insert(rank);
    }
  }
  return absentees;
}

Ranks QuietAmong(const Ranks& ranks, const Roster& roster, Time now) {
  Ranks quiet;
  for (const std::uint32_t rank : ranks) {
    if (roster[rank].QuietFor(kMissedHeartbeats, now)) quiet.push_back(rank);
  }
  return quiet;
}

v1::Finding Stall(const Group& group, std::uint32_t waiter, const Pending& awaited,
                  const Roster& roster, Time now) {
  const Absentees absentees = FindAbsentees(group, roster);
  const bool cycle = absentees.roots.empty();
  const std::set<std::uint32_t>& blamed = cycle ? absentees.all : absentees.roots;
  const Ranks culprits(blamed.begin(), blamed.end());
  if (const Ranks quiet = QuietAmong(culprits, roster, now); !quiet.empty()) {
    return SilenceStop(quiet, roster, now);
  }
  v1::Finding finding = NewFinding(
      v1::FINDING_KIND_STALL, v1::SEVERITY_STOP,
      absl::StrCat("the job has waited ", DescribeDuration(now - awaited.since), " for ",
                   NameRanks(culprits), " at ", DescribeOperation(*group.head(waiter), group), "."),
      culprits, roster);
  std::set<std::uint32_t> involved = absentees.all;
  involved.insert(group.ranks().begin(), group.ranks().end());
  Tally waiting;
  Tally late;
  for (const std::uint32_t rank : involved) {
    (blamed.contains(rank) ? late : waiting).Add(rank, DescribeRank(roster[rank], now));
  }
  waiting.AddTo(finding);
  late.AddTo(finding);
  finding.set_advice(
      cycle ? "The ranks wait for each other in different groups. Make their calls in one order."
            : "Look at what holds the late rank up, such as its input pipeline. If it is merely "
              "slow, raise the timeout (GRADSYNC_TIMEOUT).");
  return finding;
}

}  // namespace

std::optional<v1::Finding> CheckStall(const Group& group, const Roster& roster, Time now) {
  if (group.arrived() == 0 || group.conflict_since()) return std::nullopt;
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    const Rank& rank = roster[group.ranks()[member]];
    const Pending* awaited = group.awaited(member);
    if (awaited != nullptr && rank.stream && now - awaited->since >= group.timeout(member)) {
      return Stall(group, member, *awaited, roster, now);
    }
  }
  return std::nullopt;
}

v1::Finding TransportStall(const Roster& roster, Time now) {
  Ranks failed;
  Ranks others;
  Tally seen;
  for (std::uint32_t rank = 0; rank < roster.size(); ++rank) {
    const std::optional<std::string>& error = roster[rank].transport_error;
    (error ? failed : others).push_back(rank);
    seen.Add(rank, error ? "its transport failed\n" + *error : DescribeRank(roster[rank], now));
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
      "the network between the ranks is the likely cause.");
  return finding;
}

}  // namespace gradsync::server
