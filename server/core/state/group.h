// A group's members, their queues of operations, and its parameter sets. The oldest operation in a
// member's queue is its *head*. job/sequence.h compares the heads, and completes them.
#ifndef GRADSYNC_SERVER_CORE_STATE_GROUP_H_
#define GRADSYNC_SERVER_CORE_STATE_GROUP_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/protocol.h"
#include "gradsync/v1/worker.pb.h"
#include "server/core/base/clock_types.h"
#include "server/core/state/event_outcome.h"
#include "server/core/state/pace.h"
#include "server/core/state/parameter_set.h"
#include "server/core/state/record_matcher.h"
#include "server/core/state/step_times.h"
#include "server/core/state/timeline.h"

namespace gradsync::server {

// A ByteReservation keeps `bytes` counted in a running total, and subtracts them when destroyed.
struct ReleaseBytes {
  void operator()(std::uint64_t* total) const { *total -= bytes; }
  std::uint64_t bytes;
};
using ByteReservation = std::unique_ptr<std::uint64_t, ReleaseBytes>;

// An operation that one member has sent, and that has not been matched yet.
struct PendingOperation {
  bool is_awaited() const { return IsAwaited(operation); }

  v1::Operation operation;
  // For a registration, the declaration; `operation` then keeps only the model's name. Members that
  // declare the same model share one copy, because declarations are large.
  std::shared_ptr<const v1::Register> registration;
  Time since;  // When the member submitted the operation.
  // The member's later messages about parameter sets. They wait until this operation is complete,
  // because it may register or change those.
  std::vector<v1::AttachRequest> held_messages;
  // For a step that is a head, the parameter set of each report. Ownership is shared because the
  // members may release a parameter set while the step is queued.
  std::vector<std::shared_ptr<ParameterSet>> sets;
  // Counts this operation, and its held messages, in its rank's `queued_bytes`.
  ByteReservation reservation;
};

// Messages from `PendingOperation::held_messages`, each with its member.
using HeldMessages = std::vector<std::pair<std::uint32_t, v1::AttachRequest>>;

class Group {
 public:
  // `ranks` has each member's rank. `whole_job` says that the members are all ranks, in order. In a
  // `lenient` group, any two of the framework's collectives match.
  Group(std::string name, std::vector<std::uint32_t> ranks, bool whole_job, bool lenient);

  const std::string& name() const { return name_; }
  const std::vector<std::uint32_t>& ranks() const { return ranks_; }
  std::uint32_t size() const { return ranks_.size(); }
  bool whole_job() const { return whole_job_; }

  // How many operations the coordinator has dealt with, which is the sequence number of the heads.
  std::uint64_t completed() const { return completed_; }
  // Whether the vote is known to have answered the heads, so that nobody waits for them. The
  // members' reports come in batches, so the coordinator is usually behind for a moment.
  bool is_behind() const { return completed_ < decided_; }
  // Takes a member's `GroupMark.decided`.
  void NoteDecided(std::uint64_t decided) { decided_ = std::max(decided_, decided); }
  // Whether the vote is known to have refused an operation.
  bool is_refused() const { return is_refused_; }
  void NoteRefused() { is_refused_ = true; }
  // When a member last left without having reported all its operations. Absent if none has.
  std::optional<Time> last_unreported_departure() const { return last_unreported_departure_; }
  void NoteUnreportedDeparture(Time now) { last_unreported_departure_ = now; }
  // Whether all members had taken equally many steps at the last operation that all reported.
  bool is_in_step() const { return is_in_step_; }
  void set_in_step(bool is_in_step) { is_in_step_ = is_in_step; }
  // Whether any operation has been completed without all members' reports.
  bool has_gap() const { return has_gap_; }

  Pace& pace() { return pace_; }
  const Pace& pace() const { return pace_; }
  WaitEstimator& wait_estimator() { return wait_estimator_; }
  Timeline& timeline() { return timeline_; }
  const Timeline& timeline() const { return timeline_; }
  RecordMatcher& records() { return records_; }

  // Queues the member's next operation, unless the group has gone past that. Returns
  // INVALID_ARGUMENT, and queues nothing, if the operation is malformed or passes a limit. While
  // queued, the operation counts towards `queued_bytes`, which belongs to the member's rank and
  // must outlive the group.
  absl::Status Push(std::uint32_t member, v1::Operation operation, std::uint64_t& queued_bytes,
                    Time now);
  // Adds `message` to the `held_messages` of the member's last awaited operation. Returns false,
  // and does nothing, if no such operation is queued.
  bool Hold(std::uint32_t member, const v1::AttachRequest& message, std::uint64_t& queued_bytes);
  // Removes the operations numbered below `sequence_number` from all queues, and returns their
  // `held_messages`. O(members).
  HeldMessages CompleteUpTo(std::uint64_t sequence_number);
  // Empties the member's queue, and gives its next operation this sequence number.
  void Rewind(std::uint32_t member, std::uint64_t sequence_number);
  // Notes that `member` will send no more operations. If the member `raised` an error, the first
  // operation whose answer it was still awaiting is withdrawn, with all later operations.
  void Leave(std::uint32_t member, bool raised);

  // Null if the member's queue is empty.
  const PendingOperation* head(std::uint32_t member) const;
  std::size_t depth(std::uint32_t member) const { return members_[member].queue.size(); }
  // The member's oldest operation whose answer it awaits, as far as the coordinator knows, or null.
  const PendingOperation* awaited(std::uint32_t member) const;
  bool has_left(std::uint32_t member) const { return members_[member].left; }

  // How long the member may wait at one operation of this group before the job is stopped.
  Duration timeout(std::uint32_t member) const { return members_[member].timeout; }
  void SetTimeout(std::uint32_t member, Duration timeout) { members_[member].timeout = timeout; }

  // How many members have a head, follow as their head, have left the job, and have left with no
  // head. Each is O(1).
  std::uint32_t arrived() const { return arrived_; }
  std::uint32_t following() const { return following_; }
  std::uint32_t departed() const { return departed_; }
  std::uint32_t departed_without_head() const { return departed_without_head_; }

  // When two heads were first found not to match. Absent if that has never happened.
  std::optional<Time> conflict_since() const { return conflict_since_; }
  // Takes the heads that are new since the last call. Checks each step against its parameter sets,
  // and sets conflict_since() if the heads do not match. Returns the first that is malformed.
  std::optional<Malformation> CompareHeads(Time now);

  // Creates a parameter set with the next id.
  ParameterSet& AddSet(const v1::Register& registration);
  // Notes that `member` has dropped a parameter set. If all members now have, the group removes the
  // parameter set and returns it; otherwise the result is null. INVALID_ARGUMENT if the id is
  // unknown, or the member has already released it.
  absl::StatusOr<std::shared_ptr<ParameterSet>> ReleaseSet(std::uint32_t member, std::uint32_t id);
  // Takes the validated parameter sets of a reconnecting member, and releases those that the member
  // no longer has. They replace the group's own only if the member `is_ahead` of the group.
  void RestoreSets(std::uint32_t member, const v1::ResumedGroup& resumed, bool is_ahead);
  const std::map<std::uint32_t, std::shared_ptr<ParameterSet>>& sets() const { return sets_; }

  // Counts the members' open handles to this group.
  void AddHandle(std::uint32_t member);
  void RemoveHandle(std::uint32_t member);
  bool is_open_on(std::uint32_t member) const { return members_[member].handles > 0; }
  // Whether the group can be destroyed: each member has opened and closed it, and it has nothing to
  // show to an operator.
  bool is_disused() const {
    return handles_ == 0 && openers_ == size() && arrived_ == 0 && sets_.empty() &&
           timeline_.steps() == 0;
  }

 private:
  struct Member {
    std::list<PendingOperation> queue;
    std::uint64_t next = 0;   // The sequence number of the member's next operation.
    std::size_t awaited = 0;  // How many operations in `queue` are awaited.
    std::uint32_t handles = 0;
    bool has_opened = false;
    bool left = false;
    Duration timeout{};
    // The highest id of a parameter set that the member knew when it reconnected. The member had
    // released every parameter set up to this id that it did not send.
    std::uint32_t last_set_resumed = 0;
  };

  absl::StatusOr<std::shared_ptr<ParameterSet>> FindUnreleasedSet(std::uint32_t member,
                                                                  std::uint32_t id) const;
  // Moves the declaration out of `pending.operation` into `pending.registration`. Reuses the latest
  // declaration if the two are equal.
  void ShareRegistration(PendingOperation& pending);
  // Moves the times out of the member's latest step, into `bucket_times_`.
  void TakeBucketTimes(std::uint32_t member, v1::Step& step);
  // Validates each report of `step` against its parameter set, and fills in `step.sets`.
  absl::Status ResolveSets(std::uint32_t member, PendingOperation& step) const;
  // Removes the member's head, which must exist.
  void Pop(std::uint32_t member);
  void AddRestoredSet(std::uint32_t member, const v1::ResumedSet& resumed_set);
  // If the reference has lost its head, lets another member that has one take over.
  void FindReference();
  // Keep arrived() and the other counts right. Call RemoveFromCounts() before changing a member's
  // head or `left`, and AddToCounts() afterwards.
  void AddToCounts(std::uint32_t member);
  void RemoveFromCounts(std::uint32_t member);

  std::string name_;
  std::vector<std::uint32_t> ranks_;
  bool whole_job_;
  bool lenient_;
  std::uint64_t completed_ = 0;
  std::uint64_t decided_ = 0;
  bool has_gap_ = false;
  bool is_refused_ = false;
  bool is_in_step_ = true;
  std::optional<Time> last_unreported_departure_;
  Pace pace_;
  WaitEstimator wait_estimator_;
  Timeline timeline_;
  RecordMatcher records_{size()};
  std::vector<Member> members_;
  std::uint32_t arrived_ = 0;
  std::uint32_t handles_ = 0;
  std::uint32_t openers_ = 0;  // How many members have ever opened the group.
  std::uint32_t following_ = 0;
  std::uint32_t departed_ = 0;
  std::uint32_t departed_without_head_ = 0;

  std::vector<std::uint32_t> uncompared_;   // Members whose head has not been compared yet.
  std::optional<std::uint32_t> reference_;  // The member that new heads are compared with.
  std::optional<Time> conflict_since_;

  std::map<std::uint32_t, std::shared_ptr<ParameterSet>> sets_;
  std::uint32_t last_set_id_ = 0;
  // Of the queued steps, by sequence number and parameter set.
  std::map<std::pair<std::uint64_t, std::uint32_t>, BucketTimes> bucket_times_;
  std::weak_ptr<const v1::Register> latest_registration_;
  std::string latest_registration_bytes_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_GROUP_H_
