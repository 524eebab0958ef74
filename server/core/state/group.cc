#include "server/core/state/group.h"

#include <algorithm>
#include <set>
#include <utility>

#include "common/status_macros.h"
#include "common/text.h"
#include "server/core/state/matching.h"
#include "server/core/state/validation.h"

namespace gradsync::server {
namespace {

constexpr std::uint64_t kBookkeepingBytes = 512;

bool HeadsMatch(const PendingOperation& a, const PendingOperation& b, bool lenient) {
  if (a.registration != nullptr && b.registration != nullptr)
    return SameModel(*a.registration, *b.registration);
  return OperationsMatch(a.operation, b.operation, lenient);
}

}  // namespace

Group::Group(std::string name, std::vector<std::uint32_t> ranks, bool whole_job, bool lenient)
    : name_(std::move(name)),
      ranks_(std::move(ranks)),
      whole_job_(whole_job),
      lenient_(lenient),
      timeline_(size()),
      members_(ranks_.size()) {}

absl::Status Group::Push(std::uint32_t member, v1::Operation operation, std::uint64_t& queued_bytes,
                         Time now) {
  GRADSYNC_RETURN_IF_ERROR(ValidateOperation(operation, size()));
  Member& state = members_[member];
  if (queued_bytes > kMaxQueuedBytes) {
    return Malformed("it is more than ", DescribeBytes(kMaxQueuedBytes),
                     " of operations ahead of the other ranks");
  }
  if (operation.has_register_set() && sets_.size() >= kMaxSetsPerGroup) {
    return Malformed("the group already has ", kMaxSetsPerGroup, " models, which is the limit");
  }
  if (state.next++ < completed_) return absl::OkStatus();
  PendingOperation pending{.operation = std::move(operation), .since = now};
  const std::uint64_t bytes = kBookkeepingBytes + pending.operation.ByteSizeLong();
  if (pending.operation.has_step()) TakeBucketTimes(member, *pending.operation.mutable_step());
  queued_bytes += bytes;
  pending.reservation = ByteReservation(&queued_bytes, {bytes});
  if (pending.operation.has_register_set()) ShareRegistration(pending);
  if (pending.is_awaited()) ++state.awaited;
  const bool is_head = state.queue.empty();
  if (is_head) RemoveFromCounts(member);
  state.queue.push_back(std::move(pending));
  if (is_head) AddToCounts(member);
  return absl::OkStatus();
}

// The times are most of a report, and memory that is freed at once is still in the cache when the
// next report needs it.
void Group::TakeBucketTimes(std::uint32_t member, v1::Step& step) {
  for (v1::SetReport& report : *step.mutable_reports()) {
    if (report.skipped()) continue;
    bucket_times_[{members_[member].next - 1, report.set()}].Add(ranks_[member], report);
    google::protobuf::RepeatedField<std::uint64_t>().Swap(report.mutable_bucket_ready_us());
  }
}

bool Group::Hold(std::uint32_t member, const v1::AttachRequest& message,
                 std::uint64_t& queued_bytes) {
  Member& state = members_[member];
  if (state.awaited == 0 || queued_bytes > kMaxQueuedBytes) return false;
  PendingOperation& last = *std::ranges::find_if(state.queue.rbegin(), state.queue.rend(),
                                                 &PendingOperation::is_awaited);
  last.held_messages.push_back(message);
  const std::uint64_t bytes = kBookkeepingBytes + message.ByteSizeLong();
  queued_bytes += bytes;
  last.reservation.get_deleter().bytes += bytes;
  return true;
}

void Group::ShareRegistration(PendingOperation& pending) {
  const std::unique_ptr<v1::Register> given(pending.operation.release_register_set());
  pending.operation.mutable_register_set()->set_name(given->name());
  std::string bytes = given->SerializeAsString();
  if (bytes == latest_registration_bytes_) pending.registration = latest_registration_.lock();
  if (pending.registration != nullptr) return;
  latest_registration_ = pending.registration = std::make_shared<v1::Register>(std::move(*given));
  latest_registration_bytes_ = std::move(bytes);
}

absl::StatusOr<std::shared_ptr<ParameterSet>> Group::FindUnreleasedSet(std::uint32_t member,
                                                                       std::uint32_t id) const {
  const auto found = sets_.find(id);
  if (found == sets_.end() || found->second->released_by(member)) {
    return Malformed("set ", id, " is not registered in this group, or has been released");
  }
  return found->second;
}

absl::Status Group::ResolveSets(std::uint32_t member, PendingOperation& step) const {
  const auto& reports = step.operation.step().reports();
  for (const v1::SetReport& report : reports) {
    GRADSYNC_ASSIGN_OR_RETURN(std::shared_ptr<ParameterSet> set,
                              FindUnreleasedSet(member, report.set()));
    if (const absl::Status status = ValidateReport(report, *set); !status.ok()) {
      return Malformed("report of ", Quote(set->name()), ": ", status.message());
    }
    step.sets.push_back(std::move(set));
  }
  return absl::OkStatus();
}

void Group::Pop(std::uint32_t member) {
  Member& state = members_[member];
  RemoveFromCounts(member);
  if (state.queue.front().is_awaited()) --state.awaited;
  state.queue.pop_front();
  AddToCounts(member);
}

HeldMessages Group::CompleteUpTo(std::uint64_t sequence_number) {
  has_gap_ |= sequence_number > completed_ + 1 || arrived_ < size();
  HeldMessages held;
  for (std::uint32_t member = 0; arrived_ > 0 && member < size(); ++member) {
    std::list<PendingOperation>& queue = members_[member].queue;
    for (std::uint64_t first = completed_; first < sequence_number && !queue.empty(); ++first) {
      for (v1::AttachRequest& message : queue.front().held_messages) {
        held.emplace_back(member, std::move(message));
      }
      Pop(member);
    }
  }
  completed_ = sequence_number;
  while (!bucket_times_.empty() && bucket_times_.begin()->first.first < completed_) {
    auto times = bucket_times_.extract(bucket_times_.begin());
    const auto set = sets_.find(times.key().second);
    if (set != sets_.end()) set->second->set_bucket_times(std::move(times.mapped()));
  }
  return held;
}

void Group::Rewind(std::uint32_t member, std::uint64_t sequence_number) {
  Member& state = members_[member];
  RemoveFromCounts(member);
  state.queue.clear();
  state.awaited = 0;
  state.next = sequence_number;
  AddToCounts(member);
  FindReference();
}

void Group::AddHandle(std::uint32_t member) {
  if (!std::exchange(members_[member].has_opened, true)) ++openers_;
  ++members_[member].handles;
  ++handles_;
}

void Group::RemoveHandle(std::uint32_t member) {
  --members_[member].handles;
  --handles_;
}

void Group::Leave(std::uint32_t member, bool raised) {
  Member& state = members_[member];
  RemoveFromCounts(member);
  state.left = true;
  // After a conflict the heads are kept, because the finding describes them.
  if (raised && !conflict_since_) {
    for (const PendingOperation* first = awaited(member); first != nullptr;
         state.queue.pop_back()) {
      if (state.queue.back().is_awaited()) --state.awaited;
      if (&state.queue.back() == first) first = nullptr;
    }
  }
  AddToCounts(member);
  FindReference();
}

void Group::FindReference() {
  for (std::uint32_t other = 0; !reference_ && arrived_ > 0 && other < size(); ++other) {
    if (head(other) != nullptr) reference_ = other;
  }
}

const PendingOperation* Group::head(std::uint32_t member) const {
  const std::list<PendingOperation>& queue = members_[member].queue;
  return queue.empty() ? nullptr : &queue.front();
}

const PendingOperation* Group::awaited(std::uint32_t member) const {
  const Member& state = members_[member];
  if (state.awaited == 0 || state.next <= decided_) return nullptr;
  std::uint64_t sequence_number = completed_;
  for (const PendingOperation& pending : state.queue) {
    if (sequence_number++ >= decided_ && pending.is_awaited()) return &pending;
  }
  return nullptr;
}

void Group::AddToCounts(std::uint32_t member) {
  const PendingOperation* pending = head(member);
  if (has_left(member)) ++departed_;
  if (pending == nullptr) {
    if (has_left(member)) ++departed_without_head_;
    return;
  }
  ++arrived_;
  if (pending->operation.has_follow()) ++following_;
  uncompared_.push_back(member);
}

void Group::RemoveFromCounts(std::uint32_t member) {
  const PendingOperation* pending = head(member);
  if (has_left(member)) --departed_;
  if (pending == nullptr) {
    if (has_left(member)) --departed_without_head_;
    return;
  }
  --arrived_;
  if (pending->operation.has_follow()) --following_;
  if (reference_ == member) reference_.reset();
}

std::optional<Malformation> Group::CompareHeads(Time now) {
  std::optional<Malformation> malformed;
  for (const std::uint32_t member : uncompared_) {
    if (head(member) == nullptr) continue;
    PendingOperation& pending = members_[member].queue.front();
    if (pending.operation.has_step() && pending.sets.empty()) {
      if (const absl::Status status = ResolveSets(member, pending); !status.ok()) {
        if (!malformed) malformed = {ranks_[member], status};
        Rewind(member, completed_);
        continue;
      }
    }
    if (!reference_) {
      reference_ = member;
    } else if (!conflict_since_ && !HeadsMatch(*head(*reference_), pending, lenient_)) {
      conflict_since_ = now;
    }
  }
  uncompared_.clear();
  return malformed;
}

ParameterSet& Group::AddSet(const v1::Register& registration) {
  const std::uint32_t id = ++last_set_id_;
  return *(sets_[id] = std::make_shared<ParameterSet>(id, registration, size()));
}

absl::StatusOr<std::shared_ptr<ParameterSet>> Group::ReleaseSet(std::uint32_t member,
                                                                std::uint32_t id) {
  GRADSYNC_ASSIGN_OR_RETURN(std::shared_ptr<ParameterSet> set, FindUnreleasedSet(member, id));
  set->Release(member);
  if (!set->released_by_all()) return nullptr;
  sets_.erase(id);
  return set;
}

void Group::AddRestoredSet(std::uint32_t member, const v1::ResumedSet& resumed_set) {
  std::shared_ptr<ParameterSet>& set = sets_[resumed_set.set()];
  set = std::make_shared<ParameterSet>(resumed_set.set(), resumed_set.declaration(), size());
  set->Restore(resumed_set);
  for (std::uint32_t other = 0; other < size(); ++other) {
    if (other != member && members_[other].last_set_resumed >= set->id()) set->Release(other);
  }
}

void Group::RestoreSets(std::uint32_t member, const v1::ResumedGroup& resumed, bool is_ahead) {
  std::set<std::uint32_t> still_in_use;
  for (const v1::ResumedSet& resumed_set : resumed.sets()) {
    still_in_use.insert(resumed_set.set());
    if (const auto known = sets_.find(resumed_set.set()); known == sets_.end()) {
      AddRestoredSet(member, resumed_set);
    } else if (is_ahead) {
      known->second->Restore(resumed_set);
    }
  }
  members_[member].last_set_resumed = resumed.last_set();
  last_set_id_ = std::max(last_set_id_, resumed.last_set());
  for (const auto& [id, set] : sets_) {
    if (id <= resumed.last_set() && !still_in_use.contains(id) && !set->released_by(member)) {
      set->Release(member);
    }
  }
  std::erase_if(sets_, [](const auto& entry) { return entry.second->released_by_all(); });
}

}  // namespace gradsync::server
