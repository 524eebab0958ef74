#include "server/core/job/groups.h"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <optional>

#include "common/policy.h"
#include "common/status_macros.h"
#include "common/text.h"
#include "server/core/job/sequence.h"
#include "server/core/state/validation.h"

namespace gradsync::server {
namespace {

constexpr std::size_t kReleasedSetsKept = 8;

// A rank that sends an operation or a transfer is no longer blocked, though its GPU may still be.
void NoteAction(Rank& rank, Time now) {
  rank.last_action = now;
  rank.last_progress = std::max(rank.last_progress, now);
  if (rank.wait && !rank.wait->wait.on_device()) rank.wait.reset();
}

void Leave(const Membership& membership, const Rank& rank, Time now) {
  membership.group->Leave(membership.member, rank.raised());
  if (!rank.has_reported_all()) membership.group->NoteUnreportedDeparture(now);
}

}  // namespace

absl::Status Groups::Open(std::uint32_t rank, const v1::OpenGroup& open) {
  GRADSYNC_RETURN_IF_ERROR(ValidateOpenGroup(open, rank, roster_.size()));
  std::map<std::uint32_t, Membership>& handles = roster_[rank].handles;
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
  const std::size_t size = ranks.empty() ? roster_.size() : ranks.size();
  Key key{open.name(), std::move(ranks), open.instance()};
  if (membership_count_ + size > kMaxMembershipsPerJob && !by_key_.contains(key)) {
    return Malformed("the job's groups would have more than ", kMaxMembershipsPerJob,
                     " members in all");
  }
  Group& group = FindOrCreate(std::move(key));
  group.AddHandle(member);
  handles[open.handle()] = {&group, member};
  return SetTimeout(rank, open.handle(), open.timeout_ms());
}

absl::Status Groups::SetTimeout(std::uint32_t rank, std::uint32_t handle,
                                std::uint64_t timeout_ms) {
  GRADSYNC_ASSIGN_OR_RETURN(const Membership membership, MembershipOf(rank, handle));
  membership.group->SetTimeout(membership.member, DurationOf(timeout_ms, roster_[rank].timeout));
  return absl::OkStatus();
}

absl::Status Groups::Close(std::uint32_t rank, std::uint32_t handle) {
  GRADSYNC_ASSIGN_OR_RETURN(const Membership membership, MembershipOf(rank, handle));
  Rank& sender = roster_[rank];
  sender.handles.erase(handle);
  if (sender.wait && sender.wait->wait.group() == handle) sender.wait.reset();
  membership.group->RemoveHandle(membership.member);
  if (membership.group->is_disused()) Forget(*membership.group);
  return absl::OkStatus();
}

void Groups::Forget(const Group& group) {
  for (const std::uint32_t rank : group.ranks()) {
    std::erase_if(roster_[rank].memberships,
                  [&](const Membership& membership) { return membership.group == &group; });
  }
  membership_count_ -= group.size();
  transfers_.Forget(group);
  detectors_.Forget(group);
  std::erase_if(by_key_, [&](const auto& entry) { return entry.second == &group; });
  std::erase_if(groups_, [&](const std::unique_ptr<Group>& each) { return each.get() == &group; });
}

Group& Groups::FindOrCreate(Key key) {
  if (const auto found = by_key_.find(key); found != by_key_.end()) return *found->second;
  const auto& [name, listed, instance] = key;
  std::vector<std::uint32_t> ranks = listed;
  if (ranks.empty()) {
    ranks.resize(roster_.size());
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  Group& group = *groups_.emplace_back(
      std::make_unique<Group>(name, std::move(ranks), listed.empty(),
                              Tolerates(settings_, v1::FINDING_KIND_OPERATION_MISMATCH)));
  by_key_[std::move(key)] = &group;
  membership_count_ += group.size();
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    Rank& rank = roster_[group.ranks()[member]];
    rank.memberships.push_back({&group, member});
    if (rank.left()) Leave(rank.memberships.back(), rank, Time());
  }
  return group;
}

absl::StatusOr<Membership> Groups::MembershipOf(std::uint32_t rank, std::uint32_t handle) const {
  const auto found = roster_[rank].handles.find(handle);
  if (found == roster_[rank].handles.end()) {
    return Malformed("group handle ", handle, " has not been opened");
  }
  return found->second;
}

absl::Status Groups::Submit(std::uint32_t rank, v1::Operation operation, Time sent, Time now,
                            EventOutcome& outcome) {
  GRADSYNC_ASSIGN_OR_RETURN(const Membership membership, MembershipOf(rank, operation.group()));
  GRADSYNC_RETURN_IF_ERROR(Enqueue(membership, std::move(operation), sent));
  Advance(*membership.group, /*catches_up=*/false, now, outcome);
  return absl::OkStatus();
}

absl::Status Groups::Enqueue(const Membership& membership, v1::Operation operation, Time sent) {
  Group& group = *membership.group;
  Rank& sender = roster_[group.ranks()[membership.member]];
  // A rank without a wrapper tells of its steps only in its records.
  operation.set_steps(std::max(operation.steps(), sender.steps));
  GRADSYNC_RETURN_IF_ERROR(
      group.Push(membership.member, std::move(operation), sender.queued_bytes, sent));
  NoteAction(sender, sent);
  return absl::OkStatus();
}

void Groups::Advance(Group& group, bool catches_up, Time now, EventOutcome& outcome) {
  const auto release = [&](const HeldMessages& held) { ApplyHeld(group, held, outcome); };
  Sequence sequence{group, roster_, detectors_, gaps_, now, outcome, release};
  catches_up ? sequence.CatchUp() : sequence.Advance();
}

absl::Status Groups::Refused(std::uint32_t rank, std::uint32_t handle, Time now,
                             EventOutcome& outcome) {
  GRADSYNC_ASSIGN_OR_RETURN(const Membership membership, MembershipOf(rank, handle));
  membership.group->NoteRefused();
  Advance(*membership.group, /*catches_up=*/false, now, outcome);
  return absl::OkStatus();
}

void Groups::Mark(std::uint32_t rank, const v1::GroupMark& mark) {
  const auto found = roster_[rank].handles.find(mark.group());
  if (found != roster_[rank].handles.end()) found->second.group->NoteDecided(mark.decided());
}

absl::Status Groups::Record(std::uint32_t rank, const v1::BackwardRecord& record, Time sent,
                            EventOutcome& outcome) {
  GRADSYNC_RETURN_IF_ERROR(ValidateBackwardRecord(record));
  GRADSYNC_ASSIGN_OR_RETURN(const Membership membership, MembershipOf(rank, record.group()));
  Rank& sender = roster_[rank];
  sender.steps = std::max(sender.steps, record.steps());
  sender.last_progress = std::max(sender.last_progress, sent);
  if (record.has_times()) sender.sees_forward = record.times().forward_us() > 0;

  Group& group = *membership.group;
  const std::vector<v1::BackwardRecord> records = group.records().Add(membership.member, record);
  if (records.empty()) return absl::OkStatus();
  StepTimesRecord times{.complete = true};
  for (const v1::BackwardRecord& each : records) {
    times.by_member.push_back(each.has_times() ? &each.times() : nullptr);
    times.complete &= each.has_times();
  }
  const bool are_alike = std::ranges::all_of(records, &v1::BackwardRecord::like_ranks);
  group.pace().OnCompletion(/*step=*/true, sent);
  group.timeline().Add(std::max<std::uint64_t>(records.front().steps(), 1) - 1, times.by_member,
                       are_alike ? group.wait_estimator().Observe(times) : 0, sent);
  if (!are_alike) return absl::OkStatus();
  if (times.complete) {
    const std::uint32_t slowest = group.ranks()[SlowestMember(times)];
    for (const std::uint32_t each : group.ranks()) roster_[each].slowest_peer = slowest;
  }
  detectors_.OnBackwardRecords(group, records, outcome);
  detectors_.OnStepTimes(group, times, outcome);
  return absl::OkStatus();
}

absl::Status Groups::OnSetMessage(std::uint32_t rank, std::uint32_t handle,
                                  const v1::AttachRequest& message, EventOutcome& outcome) {
  GRADSYNC_ASSIGN_OR_RETURN(const Membership membership, MembershipOf(rank, handle));
  return membership.group->Hold(membership.member, message, roster_[rank].queued_bytes)
             ? absl::OkStatus()
             : ApplyToSet(membership, message, outcome);
}

void Groups::ApplyHeld(Group& group, const HeldMessages& held, EventOutcome& outcome) {
  for (const auto& [member, message] : held) {
    const absl::Status status = ApplyToSet({&group, member}, message, outcome);
    if (!status.ok()) outcome.malformed = {group.ranks()[member], status};
  }
}

absl::Status Groups::ApplyToSet(const Membership& membership, const v1::AttachRequest& message,
                                EventOutcome& outcome) {
  Group& group = *membership.group;
  if (message.has_fingerprint()) {
    detectors_.OnFingerprint(group.ranks()[membership.member], group, message.fingerprint(),
                             outcome);
  } else if (message.has_new_plan()) {
    const auto set = group.sets().find(message.new_plan().set());
    if (set != group.sets().end()) set->second->AdoptPlan(message.new_plan().plan());
  } else {
    const auto forgotten = group.ReleaseSet(membership.member, message.release_set().set());
    // The parameter set's registration may have been in a gap.
    if (!forgotten.ok()) return group.has_gap() ? absl::OkStatus() : forgotten.status();
    if (*forgotten != nullptr) released_sets_.push_back(detectors_.StatusOf(group, **forgotten));
    if (released_sets_.size() > kReleasedSetsKept) released_sets_.pop_front();
  }
  return absl::OkStatus();
}

absl::Status Groups::Transfer(std::uint32_t rank, const v1::PeerTransfer& transfer, Time sent,
                              EventOutcome& outcome) {
  GRADSYNC_RETURN_IF_ERROR(NoteTransfer(rank, transfer, outcome));
  NoteAction(roster_[rank], sent);
  return absl::OkStatus();
}

absl::Status Groups::NoteTransfer(std::uint32_t rank, const v1::PeerTransfer& transfer,
                                  EventOutcome& outcome) {
  GRADSYNC_RETURN_IF_ERROR(ValidateTransfer(transfer, roster_.size()));
  GRADSYNC_ASSIGN_OR_RETURN(const Membership membership, MembershipOf(rank, transfer.group()));
  if (const std::optional<TransferSizeMismatch> mismatch =
          transfers_.Note(rank, *membership.group, transfer)) {
    detectors_.OnTransferSizeMismatch(*mismatch, outcome);
  }
  return absl::OkStatus();
}

// No operation is compared until all of the rank's state has been taken over.
absl::Status Groups::Resume(std::uint32_t rank, const v1::Resume& resume, Time now,
                            EventOutcome& outcome) {
  Rank& sender = roster_[rank];
  gaps_.Add(std::max(sender.steps, resumed_steps_), resume.steps());
  resumed_steps_ = std::max(resumed_steps_, resume.steps());
  // The handles that `resume` does not list were closed while the rank was disconnected.
  std::map<std::uint32_t, Membership> closed = sender.handles;
  for (const v1::ResumedGroup& resumed : resume.groups()) {
    closed.erase(resumed.open().handle());
    GRADSYNC_RETURN_IF_ERROR(ResumeGroup(rank, resumed, now, outcome));
    if (resume.steps() > sender.steps) {
      sender.handles.at(resumed.open().handle()).group->timeline().Interrupt();
    }
  }
  for (const v1::PeerTransfer& transfer : resume.transfers()) {
    GRADSYNC_RETURN_IF_ERROR(NoteTransfer(rank, transfer, outcome));
  }
  sender.steps = std::max(sender.steps, resume.steps());
  for (const auto& [handle, membership] : closed) GRADSYNC_RETURN_IF_ERROR(Close(rank, handle));
  for (const Membership& membership : sender.memberships) {
    Advance(*membership.group, /*catches_up=*/false, now, outcome);
  }
  return absl::OkStatus();
}

// The rank will never report the operations that it has had answers to, so the group skips them.
absl::Status Groups::ResumeGroup(std::uint32_t rank, const v1::ResumedGroup& resumed, Time now,
                                 EventOutcome& outcome) {
  const v1::OpenGroup& open = resumed.open();
  if (!roster_[rank].handles.contains(open.handle())) GRADSYNC_RETURN_IF_ERROR(Open(rank, open));
  GRADSYNC_RETURN_IF_ERROR(SetTimeout(rank, open.handle(), open.timeout_ms()));
  const Membership membership = roster_[rank].handles.at(open.handle());
  Group& group = *membership.group;
  GRADSYNC_RETURN_IF_ERROR(ValidateResumedGroup(resumed, group.size()));
  group.NoteDecided(resumed.decided());
  group.Rewind(membership.member, resumed.decided());
  const bool is_ahead = resumed.decided() > group.completed();
  const HeldMessages held = is_ahead ? group.CompleteUpTo(resumed.decided()) : HeldMessages();
  group.RestoreSets(membership.member, resumed, is_ahead);
  ApplyHeld(group, held, outcome);
  for (const v1::Operation& operation : resumed.operations()) {
    GRADSYNC_RETURN_IF_ERROR(Enqueue(membership, operation, now));
  }
  return absl::OkStatus();
}

absl::Status Groups::Heartbeat(std::uint32_t rank, const v1::Heartbeat& heartbeat, Time now) {
  roster_[rank].wait.reset();
  if (!heartbeat.has_wait()) return absl::OkStatus();
  v1::Wait wait = heartbeat.wait();
  GRADSYNC_RETURN_IF_ERROR(ValidateTransfer(wait.transfer(), roster_.size()));
  GRADSYNC_ASSIGN_OR_RETURN(const Membership membership, MembershipOf(rank, wait.group()));
  wait.set_description(Clip(wait.description(), kMaxTextBytes));
  const Time since = now - DurationOf(wait.waited_ms(), {});
  roster_[rank].wait = {std::move(wait), membership, since, now};
  return absl::OkStatus();
}

void Groups::OnLeft(std::uint32_t rank, Time now, EventOutcome& outcome) {
  for (const Membership& membership : roster_[rank].memberships) {
    Leave(membership, roster_[rank], now);
    Advance(*membership.group, /*catches_up=*/false, now, outcome);
  }
}

void Groups::CatchUp(Time now, EventOutcome& outcome) {
  for (const auto& group : groups_) Advance(*group, /*catches_up=*/true, now, outcome);
}

void Groups::OnTick(Time now, EventOutcome& outcome) {
  CatchUp(now, outcome);
  if (!outcome.stop) detectors_.CheckWaits(groups_, transfers_, now, outcome);
}

void Groups::DescribeSets(v1::JobStatus& status) const {
  gaps_.Describe(status);
  for (const v1::SetStatus& set : released_sets_) *status.add_sets() = set;
  for (const std::unique_ptr<Group>& group : groups_) {
    for (const auto& [id, set] : group->sets()) {
      *status.add_sets() = detectors_.StatusOf(*group, *set);
    }
    detectors_.DescribeWatched(*group, status);
  }
}

void Groups::DescribePace(Time now, v1::JobSummary& summary) const {
  const auto busiest = std::ranges::max_element(
      groups_, {}, [](const std::unique_ptr<Group>& group) { return group->timeline().steps(); });
  if (busiest == groups_.end()) return;
  summary.set_step_us(ClampMicroseconds((*busiest)->timeline().step_us()));
  summary.set_wait_us(ClampMicroseconds((*busiest)->timeline().wait_us()));
  if (summary.state() != v1::JOB_STATE_RUNNING) return;
  std::optional<Time> last_step;
  for (const auto& group : groups_) last_step = std::max(last_step, group->pace().last_step());
  if (last_step) summary.set_since_last_step_ms((now - *last_step) / std::chrono::milliseconds(1));
}

void Groups::DescribeTimelines(v1::GetJobResponse& detail) const {
  for (const std::unique_ptr<Group>& group : groups_) {
    if (group->timeline().steps() == 0) continue;
    v1::Timeline& timeline = *detail.add_timelines();
    timeline.set_group(group->name());
    timeline.mutable_ranks()->Add(group->ranks().begin(), group->ranks().end());
    group->timeline().Describe(timeline);
  }
}

}  // namespace gradsync::server
