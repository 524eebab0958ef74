#include "server/core/groups.h"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <optional>

#include "common/status_macros.h"
#include "server/core/detectors/stall.h"
#include "server/core/validation.h"
#include "server/core/wait_graph.h"

namespace gradsync::server {
namespace {

constexpr std::size_t kMaxHandlesPerRank = 1U << 16U;
constexpr std::size_t kReleasedSetsKept = 8;
// The search for blocked questions is O(ranks). Larger jobs run it on ticks, not on each message.
constexpr std::size_t kMaxRanksSearchedAtOnce = 64;

}  // namespace

absl::Status Groups::Open(std::uint32_t rank, const v1::OpenGroup& open) {
  GRADSYNC_RETURN_IF_ERROR(ValidateOpenGroup(open, rank, roster_.size()));
  std::map<std::uint32_t, Seat>& handles = roster_[rank].handles;
  if (handles.contains(open.handle())) {
    return Malformed("group handle ", open.handle(), " is already in use");
  }
  if (handles.size() >= kMaxHandlesPerRank) {
    return Malformed("it opened more than ", kMaxHandlesPerRank, " groups");
  }
  std::vector<std::uint32_t> ranks(open.ranks().begin(), open.ranks().end());
  const std::uint32_t member =
      ranks.empty() ? rank : std::ranges::find(ranks, rank) - ranks.begin();
  if (ranks.size() == roster_.size() && std::ranges::is_sorted(ranks)) ranks.clear();
  Group& group = FindOrCreate({open.name(), std::move(ranks)});
  group.SetTimeout(member, DurationOf(open.timeout_ms(), roster_[rank].timeout));
  handles[open.handle()] = {&group, member};
  return absl::OkStatus();
}

Group& Groups::FindOrCreate(Key key) {
  if (const auto found = by_key_.find(key); found != by_key_.end()) return *found->second;
  std::vector<std::uint32_t> ranks = key.second;
  if (ranks.empty()) {
    ranks.resize(roster_.size());
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  Group& group = *groups_.emplace_back(
      std::make_unique<Group>(key.first, std::move(ranks), key.second.empty()));
  by_key_[std::move(key)] = &group;
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    Rank& rank = roster_[group.ranks()[member]];
    rank.seats.push_back({&group, member});
    if (rank.left()) group.Leave(member, rank.raised());
  }
  return group;
}

absl::StatusOr<Seat> Groups::SeatOf(std::uint32_t rank, std::uint32_t handle) const {
  const auto found = roster_[rank].handles.find(handle);
  if (found == roster_[rank].handles.end()) {
    return Malformed("group handle ", handle, " has not been opened");
  }
  return found->second;
}

absl::Status Groups::Submit(std::uint32_t rank, v1::Operation operation, Time now,
                            Progress& progress) {
  GRADSYNC_ASSIGN_OR_RETURN(const Seat seat, SeatOf(rank, operation.group()));
  Group& group = *seat.group;
  GRADSYNC_RETURN_IF_ERROR(group.Push(seat.member, std::move(operation), now));
  const std::uint64_t action = roster_[rank].actions++;
  if (group.head(seat.member)->question && group.IsLateQuestion(seat.member, action)) {
    DeclineQuestions(group, {seat.member}, roster_, progress);
  }
  AdvanceGroup(group, now, progress);
  AfterAction(now, progress);
  return absl::OkStatus();
}

absl::Status Groups::Release(std::uint32_t rank, const v1::ReleaseSet& release) {
  GRADSYNC_ASSIGN_OR_RETURN(const Seat seat, SeatOf(rank, release.group()));
  GRADSYNC_ASSIGN_OR_RETURN(const std::shared_ptr<ParameterSet> set,
                            seat.group->ReleaseSet(seat.member, release.set()));
  if (set->released_by_all()) {
    released_sets_.push_back(set->Status(seat.group->name(), seat.group->ranks()));
    if (released_sets_.size() > kReleasedSetsKept) released_sets_.pop_front();
  }
  return absl::OkStatus();
}

absl::Status Groups::Transfer(std::uint32_t rank, const v1::PeerTransfer& transfer, Time now,
                              Progress& progress) {
  if (transfer.peer() >= roster_.size()) {
    return Malformed("peer ", transfer.peer(), " is outside a world size of ", roster_.size());
  }
  if (transfer.send() && !transfer.has_peer()) return Malformed("the send names no peer");
  if (transfer.send()) {
    transfers_.Send(rank, transfer.peer());
  } else {
    transfers_.Receive(rank, transfer.has_peer() ? std::optional(transfer.peer()) : std::nullopt);
  }
  ++roster_[rank].actions;
  AfterAction(now, progress);
  return absl::OkStatus();
}

void Groups::OnLeft(std::uint32_t rank, Time now, Progress& progress) {
  for (const Seat& seat : roster_[rank].seats) {
    seat.group->Leave(seat.member, roster_[rank].raised());
    AdvanceGroup(*seat.group, now, progress);
  }
  AfterAction(now, progress);
}

void Groups::OnTick(Time now, Progress& progress) {
  DeclineBlockedQuestions(now, progress);
  for (const std::unique_ptr<Group>& group : groups_) {
    if (group->conflict_since()) AdvanceGroup(*group, now, progress);
    if (!progress.stop) progress.stop = CheckStall(*group, roster_, now);
  }
}

void Groups::AdvanceGroup(Group& group, Time now, Progress& progress) {
  Advance(group, roster_, now, progress);
  if (group.asking() > 0 && std::ranges::find(asked_, &group) == asked_.end()) {
    asked_.push_back(&group);
  }
}

void Groups::AfterAction(Time now, Progress& progress) {
  if (roster_.size() <= kMaxRanksSearchedAtOnce) DeclineBlockedQuestions(now, progress);
}

void Groups::DeclineBlockedQuestions(Time now, Progress& progress) {
  for (Group* group : std::exchange(asked_, {})) {
    if (group->asking() > 0 && AskerIsAwaitedElsewhere(*group, roster_, transfers_)) {
      // Members that are still computing may be in the same backward. Their questions must not
      // wait for the next ones of those declined here, and be averaged with them.
      for (std::uint32_t member = 0; member < group->size(); ++member) {
        const std::uint32_t rank = group->ranks()[member];
        if (!IsWaiting(rank, roster_, transfers_)) {
          group->ExpectLateQuestion(member, roster_[rank].actions);
        }
      }
      DeclineQuestions(*group, group->askers(), roster_, progress);
    }
    AdvanceGroup(*group, now, progress);
  }
}

void Groups::DescribeSets(v1::JobStatus& status) const {
  for (const v1::SetStatus& set : released_sets_) *status.add_sets() = set;
  for (const std::unique_ptr<Group>& group : groups_) {
    for (const auto& [id, set] : group->sets()) {
      *status.add_sets() = set->Status(group->name(), group->ranks());
    }
  }
}

}  // namespace gradsync::server
