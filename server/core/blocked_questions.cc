#include "server/core/blocked_questions.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <vector>

namespace gradsync::server {
namespace {

// Finds the ranks that cannot go on until the question in one group is answered.
class BlockedRanks {
 public:
  BlockedRanks(const Group& asked, const Roster& roster, const OpenTransfers& transfers)
      : asked_(asked), roster_(roster), transfers_(transfers), blocked_(roster.size()) {}

  bool contains(std::uint32_t rank) const { return blocked_[rank]; }

  // Adds `rank` and all that wait for it.
  void Add(std::uint32_t rank) {
    Visit(rank);
    while (!frontier_.empty()) {
      const std::uint32_t next = frontier_.back();
      frontier_.pop_back();
      if (const auto found = transfers_.waiting_for.find(next);
          found != transfers_.waiting_for.end()) {
        for (const std::uint32_t waiter : found->second) Visit(waiter);
      }
      for (const Seat& seat : roster_[next].seats) VisitMembersAhead(seat);
    }
  }

 private:
  void Visit(std::uint32_t rank) {
    if (blocked_[rank]) return;
    blocked_[rank] = true;
    frontier_.push_back(rank);
  }

  void VisitMembersAhead(const Seat& seat) {
    const Group& group = *seat.group;
    if (&group == &asked_ || group.arrived() == 0) return;
    const std::size_t depth = group.depth(seat.member);
    const auto [searched, first] = searched_depth_.try_emplace(&group, depth);
    if (!first && searched->second <= depth) return;
    searched->second = depth;
    for (std::uint32_t member = 0; member < group.size(); ++member) {
      if (group.depth(member) > depth) Visit(group.ranks()[member]);
    }
  }

  const Group& asked_;
  const Roster& roster_;
  const OpenTransfers& transfers_;
  std::vector<bool> blocked_;
  std::vector<std::uint32_t> frontier_;
  std::map<const Group*, std::size_t> searched_depth_;  // Members beyond it have been visited.
};

}  // namespace

bool IsWaiting(std::uint32_t rank, const Roster& roster, const OpenTransfers& transfers) {
  return transfers.waiting.contains(rank) ||
         std::ranges::any_of(roster[rank].seats,
                             [](const Seat& seat) { return seat.group->depth(seat.member) > 0; });
}

bool AskerIsAwaitedElsewhere(const Group& group, const Roster& roster,
                             const OpenTransfers& transfers) {
  BlockedRanks blocked(group, roster, transfers);
  for (const std::uint32_t member : group.askers()) blocked.Add(group.ranks()[member]);

  // A receive from any source waits for an asker only once nobody else is free to send.
  bool anyone_free = false;
  for (std::uint32_t rank = 0; rank < roster.size() && !anyone_free; ++rank) {
    anyone_free = !roster[rank].ended() && !IsWaiting(rank, roster, transfers);
  }
  for (std::uint32_t rank = 0; rank < roster.size() && !anyone_free; ++rank) {
    if (transfers.waiting_for_anyone.contains(rank)) blocked.Add(rank);
  }

  for (std::uint32_t member = 0; member < group.size(); ++member) {
    if (group.head(member) == nullptr && blocked.contains(group.ranks()[member])) return true;
  }
  return false;
}

}  // namespace gradsync::server
