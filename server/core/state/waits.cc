#include "server/core/state/waits.h"

#include <algorithm>

#include "common/text.h"
#include "server/core/findings/evidence.h"

namespace gradsync::server {
namespace {

using For = Waiting::For;

std::optional<Waiting> ForAnswer(const Rank& rank, Time now) {
  std::optional<Waiting> oldest;
  for (const Membership& seat : rank.seats) {
    const Pending* awaited = seat.group->awaited(seat.member);
    if (awaited == nullptr || (oldest && oldest->age >= now - awaited->since)) continue;
    oldest = {.what = For::kMembers,
              .seat = seat,
              .age = now - awaited->since,
              .certain = !awaited->operation.concurrent(),
              .pending = awaited};
  }
  return oldest;
}

// A rank's clock counts time in which the whole job was suspended, and the coordinator's does not.
// So a wait is never taken to be older than the message that led to it.
Waiting AsReported(const Rank& rank, const ReportedWait& reported, const PeerTransfers& transfers) {
  const auto& [wait, seat, since, confirmed] = reported;
  Waiting waiting{.what = For::kTensors,
                  .seat = seat,
                  .peer = wait.transfer().peer(),
                  .age = confirmed - since,
                  .certain = !wait.concurrent() && !wait.on_device(),
                  .reported = &wait};
  const Pending* head = seat.group->head(seat.member);
  if (wait.has_transfer()) {
    if (transfers.IsOpen(rank.process.rank(), *seat.group, wait.transfer())) {
      waiting.what = wait.transfer().has_peer() ? For::kPeer : For::kAnyPeer;
    }
    if (waiting.certain) waiting.age = confirmed - std::max(since, rank.last_action);
  } else if (head != nullptr && head->operation.request() <= wait.request()) {
    waiting.what = For::kMembers;
    waiting.age = confirmed - std::max(since, head->since);
  } else {
    waiting.age = confirmed - std::max(since, seat.group->pace().last_completion());
  }
  return waiting;
}

std::optional<Waiting> ForAnnouncement(const Rank& rank, Time now) {
  for (const Membership& seat : rank.seats) {
    const Pending* head = seat.group->head(seat.member);
    if (head == nullptr) continue;
    return Waiting{.what = For::kMembers,
                   .seat = seat,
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
  const Group& group = *seat.group;
  for (std::uint32_t member = 0; what != For::kTensors && member < group.size(); ++member) {
    if (what == For::kAnyPeer ? member != seat.member : group.head(member) == nullptr) {
      ranks.push_back(group.ranks()[member]);
    }
  }
  return ranks;
}

std::string Waiting::Describe() const {
  if (pending != nullptr) return DescribeOperation(*pending, *seat.group);
  return Printable(reported->description()) + InGroup(*seat.group);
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
    // Its group is about to be stopped for another reason.
    if (waiting && waiting->seat.group->conflict_since()) waiting.reset();
    if (waiting) waiting->age = std::min(waiting->age, now - rank.awake_since);
  }
  return waits;
}

}  // namespace gradsync::server
