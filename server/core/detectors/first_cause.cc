#include "server/core/detectors/first_cause.h"

#include <algorithm>

#include "server/core/detectors/rank_died.h"
#include "server/core/detectors/rank_left.h"
#include "server/core/detectors/stall.h"

namespace gradsync::server {
namespace {

// A rank that ended with an error while no other needed it is blamed for failures within this time.
constexpr Duration kErrorMemory = std::chrono::seconds(30);
// A dead rank's stream breaks within milliseconds. If none has broken this long after a transport
// failure, no death caused that failure.
constexpr Duration kDeathShowsWithin = std::chrono::milliseconds(300);

}  // namespace

void FirstCause::OnDeparture(std::uint32_t rank, const Roster& roster, Time now) {
  if (departed_.insert(rank).second) departures_.push_back({rank, now});
  if (roster[rank].raised()) last_raise_ = now;
}

void FirstCause::OnReturn(std::uint32_t rank) {
  if (departed_.erase(rank) == 0) return;
  std::erase_if(departures_, [&](const Departure& departure) { return departure.rank == rank; });
}

void FirstCause::OnExit(std::uint32_t rank, const Roster& roster, Time now) {
  vanished_.erase(rank);
  const Rank& exited = roster[rank];
  if (exited.dead()) {
    MarkFailed(now);
  } else if (exited.raised() && exited.exit && !exited.exit->clean() &&
             departed_.size() < roster.size()) {
    needed_.insert(rank);
    MarkFailed(now);
  }
}

void FirstCause::OnProcessGone(std::uint32_t rank, const Roster& roster, Time now) {
  OnDeparture(rank, roster, now);
  if (vanished_.empty()) vanished_since_ = now;
  vanished_.insert(rank);
}

void FirstCause::OnTransportFailure(std::uint32_t rank, Time now) {
  if (!first_failed_transport_) first_failed_transport_ = rank;
  MarkFailed(now);
}

void FirstCause::OnLeftMemberNeeded(const Group& group, Time now) {
  if (!needed_.empty()) return;
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    if (group.has_left(member) && group.head(member) == nullptr) {
      needed_.insert(group.ranks()[member]);
    }
  }
  MarkFailed(now);
}

void FirstCause::MarkFailed(Time now) {
  if (!failed_since_) failed_since_ = now;
}

bool FirstCause::IsSuspect(const Departure& departure, const Rank& rank, Time failure) const {
  // A rank whose transport failed ended because of something else.
  if (rank.transport_error) return false;
  if (!rank.left()) return true;
  if (needed_.contains(departure.rank)) return true;
  const bool failed = rank.raised() || (rank.exit && !rank.exit->clean());
  return failed && failure - departure.time <= kErrorMemory;
}

std::optional<v1::Finding> FirstCause::Check(const Roster& roster, Duration least_wait,
                                             Time now) const {
  if (!failed_since_ && vanished_.empty()) return std::nullopt;
  const Time failure = failed_since_.value_or(vanished_since_);
  const bool patient = now - failure < kCauseGrace;

  for (const Departure& departure : departures_) {
    const Rank& rank = roster[departure.rank];
    if (!IsSuspect(departure, rank, failure)) continue;
    if (rank.left()) {
      // A process that has vanished may yet turn out to have exited cleanly.
      if (!failed_since_ && patient) return std::nullopt;
      return RankLeft(departure.rank, roster, now);
    }
    if (rank.exit) return RankDied(departure.rank, roster, now);
    // The rank's launcher may be about to name the signal, or the rank's last messages may still be
    // on their way.
    const bool news_expected = rank.launcher || (rank.stream && !rank.process_gone);
    if ((patient && news_expected) || now - failure < least_wait) return std::nullopt;
    const bool peer_failed = first_failed_transport_ || last_raise_ >= departure.time;
    if (rank.process_gone || peer_failed) return RankDied(departure.rank, roster, now);
    if (patient) return std::nullopt;
  }

  if (!first_failed_transport_) return std::nullopt;
  if (const auto finished = FinishedPeer(roster); finished && now - failure >= kDeathShowsWithin) {
    return RankLeft(*finished, roster, now);
  }
  if (patient) return std::nullopt;
  return TransportStall(roster, now);
}

std::optional<std::uint32_t> FirstCause::FinishedPeer(const Roster& roster) const {
  if (!first_failed_transport_) return std::nullopt;
  const std::vector<Membership>& memberships = roster[*first_failed_transport_].memberships;
  for (const Departure& departure : departures_) {
    const Rank& rank = roster[departure.rank];
    if (!rank.left() || rank.transport_error) continue;
    const bool shares_group =
        std::ranges::find_first_of(rank.memberships, memberships, {}, &Membership::group,
                                   &Membership::group) != rank.memberships.end();
    if (shares_group) return departure.rank;
  }
  return std::nullopt;
}

}  // namespace gradsync::server
