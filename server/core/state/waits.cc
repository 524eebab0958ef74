#include "server/core/state/waits.h"

#include <algorithm>

namespace gradsync::server {
namespace {

using For = Waiting::For;

std::optional<Waiting> ForAnswer(const Rank& rank, Time now) {
  std::optional<Waiting> oldest;
  for (const Membership& membership : rank.memberships) {
    const PendingOperation* awaited = membership.group->awaited(membership.member);
    if (awaited == nullptr || (oldest && oldest->age >= now - awaited->since)) continue;
    oldest = {.what = For::kMembers,
              .membership = membership,
              .age = now - awaited->since,
              .certain = !awaited->operation.concurrent(),
              .pending = awaited};
  }
  return oldest;
}

// The wait that a heartbeat reported. The rank's clock counts time in which the whole job was
// suspended, and the coordinator's does not. So where the coordinator saw the event that led to the
// wait, the wait is taken to be no older than that event.
Waiting AsReported(const Rank& rank, const ReportedWait& reported, const PeerTransfers& transfers) {
  const auto& [wait, membership, since, confirmed] = reported;
  Waiting waiting{.what = For::kTensors,
                  .membership = membership,
                  .peer = wait.transfer().peer(),
                  .age = confirmed - since,
                  .certain = !wait.concurrent() && !wait.on_device(),
                  .reported = &wait};
  const PendingOperation* head = membership.group->head(membership.member);
  if (wait.has_transfer()) {
    if (transfers.IsOpen(rank.process.rank(), *membership.group, wait.transfer())) {
      waiting.what = wait.transfer().has_peer() ? For::kPeer : For::kAnyPeer;
    }
    if (waiting.certain) waiting.age = confirmed - std::max(since, rank.last_action);
  } else if (head != nullptr && head->operation.request() <= wait.request()) {
    waiting.what = For::kMembers;
    waiting.age = confirmed - std::max(since, head->since);
  } else {
    waiting.age = confirmed - std::max(since, membership.group->pace().last_completion());
  }
  return waiting;
}

std::optional<Waiting> ForAnnouncement(const Rank& rank, Time now) {
  for (const Membership& membership : rank.memberships) {
    const PendingOperation* head = membership.group->head(membership.member);
    if (head == nullptr) continue;
    return Waiting{.what = For::kMembers,
                   .membership = membership,
                   .age = now - rank.last_action,
                   .blocked = false,
                   .pending = head};
  }
  return std::nullopt;
}

}  // namespace

std::vector<std::uint32_t> Waiting::Awaited() const {
  if (what == For::kPeer) return {peer};
  std::vector<std::uint32_t> ranks;
  const Group& group = *membership.group;
  for (std::uint32_t member = 0; what != For::kTensors && member < group.size(); ++member) {
    if (what == For::kAnyPeer ? member != membership.member : group.head(member) == nullptr) {
      ranks.push_back(group.ranks()[member]);
    }
  }
  return ranks;
}

Waits FindWaits(const Roster& roster, const PeerTransfers& transfers, Time now) {
  Waits waits(roster.size());
  for (std::uint32_t index = 0; index < roster.size(); ++index) {
    const Rank& rank = roster[index];
    if (!rank.stream || rank.ended() || rank.QuietFor(kMissedHeartbeats, now)) continue;
    std::optional<Waiting>& waiting = waits[index];
    waiting = ForAnswer(rank, now);
    if (!waiting && rank.wait) waiting = AsReported(rank, *rank.wait, transfers);
    if (!waiting) waiting = ForAnnouncement(rank, now);
    if (waiting && waiting->what == For::kMembers && waiting->membership.group->is_behind()) {
      waiting.reset();  // The heads do not show whom it waits for.
    }
    // A group with a conflict is about to be stopped for that, which explains the wait.
    if (waiting && waiting->membership.group->conflict_since()) waiting.reset();
    if (waiting) waiting->age = std::min(waiting->age, now - rank.awake_since);
  }
  return waits;
}

}  // namespace gradsync::server
