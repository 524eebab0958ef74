// A group's members, their queues of operations, and its parameter sets. The oldest operation in a
// member's queue is its *head*. job/sequence.h matches the heads and answers them.
#ifndef GRADSYNC_SERVER_CORE_STATE_GROUP_H_
#define GRADSYNC_SERVER_CORE_STATE_GROUP_H_

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/protocol.h"
#include "gradsync/v1/worker.pb.h"
#include "server/core/base/clock_types.h"
#include "server/core/decide/step_times.h"
#include "server/core/state/answer_log.h"
#include "server/core/state/event_outcome.h"
#include "server/core/state/pace.h"
#include "server/core/state/parameter_set.h"
#include "server/core/state/record_matcher.h"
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
  bool needs_answer() const { return IsAnswered(operation); }

  v1::Operation operation;
  // For a registration, the declaration; `operation` then keeps only the model's name. Members that
  // declare the same model share one copy, because declarations are large.
  std::shared_ptr<const v1::Register> registration;
  Time since;  // When the operation arrived.
  // For a step, the parameter set of each report. Ownership is shared because the members may
  // release a parameter set while the step is queued.
  std::vector<std::shared_ptr<ParameterSet>> sets;
  ByteReservation reservation;  // Counts this operation in its rank's `queued_bytes`.
};

class Group {
 public:
  // `ranks` has each member's rank. `whole_job` says that the members are all ranks, in order. In a
  // `lenient` group, any two of the framework's collectives match.
  Group(std::string name, std::vector<std::uint32_t> ranks, bool whole_job, bool lenient);

  const std::string& name() const { return name_; }
  const std::vector<std::uint32_t>& ranks() const { return ranks_; }
  std::uint32_t size() const { return ranks_.size(); }
  bool whole_job() const { return whole_job_; }

  AnswerLog& answer_log() { return answer_log_; }
  const AnswerLog& answer_log() const { return answer_log_; }
  Pace& pace() { return pace_; }
  const Pace& pace() const { return pace_; }
  WaitEstimator& wait_estimator() { return wait_estimator_; }
  Timeline& timeline() { return timeline_; }
  const Timeline& timeline() const { return timeline_; }
  RecordMatcher& records() { return records_; }

  // Queues an operation. Returns INVALID_ARGUMENT, and queues nothing, if the operation is
  // malformed or passes a limit. While queued, the operation counts towards `queued_bytes`, which
  // belongs to the member's rank and must outlive the group.
  absl::Status Push(std::uint32_t member, v1::Operation operation, std::uint64_t& queued_bytes,
                    Time now);
  // Removes the member's head, which must exist.
  void Pop(std::uint32_t member);
  // Notes that `member` will send no more operations. If the member `raised` an error, the first
  // operation whose answer it was awaiting is withdrawn, with all later operations.
  void Leave(std::uint32_t member, bool raised);

  // Null if the member's queue is empty.
  const PendingOperation* head(std::uint32_t member) const;
  std::size_t depth(std::uint32_t member) const { return members_[member].queue.size(); }
  // The member's oldest operation that awaits an answer, or null.
  const PendingOperation* awaited(std::uint32_t member) const;
  bool has_left(std::uint32_t member) const { return members_[member].left; }

  // How far the group has come, for a rank that calls the group `handle`.
  v1::GroupMark MarkFor(std::uint32_t handle) const;
  // Adds the member's mark to `marks` if its operations up to `await.request` are complete.
  // Otherwise the member waits, and FinishAwaits() adds the mark once they are.
  void AwaitMatch(std::uint32_t member, const v1::AwaitMatch& await, MarksByRank& marks);
  void FinishAwaits(MarksByRank& marks);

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
  // Compares the heads that are new since the last call with the others, and sets conflict_since()
  // if they do not match.
  void CompareHeads(Time now);

  // Creates a parameter set with the next id.
  ParameterSet& AddSet(const v1::Register& registration);
  // Notes that `member` has dropped a parameter set. If all members now have, the group removes the
  // parameter set and returns it; otherwise the result is null. INVALID_ARGUMENT if the id is
  // unknown, or the member has already released it.
  absl::StatusOr<std::shared_ptr<ParameterSet>> ReleaseSet(std::uint32_t member, std::uint32_t id);
  // Adopts a validated parameter set from a reconnecting `member`, unless the group's own copy has
  // had as many steps.
  void RestoreSet(std::uint32_t member, const v1::ResumedSet& resumed_set);
  // Calls RestoreSet() for each parameter set of a reconnecting member, and releases those that the
  // member no longer has.
  void RestoreSets(std::uint32_t member, const v1::ResumedGroup& resumed);
  const std::map<std::uint32_t, std::shared_ptr<ParameterSet>>& sets() const { return sets_; }

  // Counts the members' open handles to this group.
  void AddHandle() { ++handles_; }
  void RemoveHandle() { --handles_; }
  // Whether the group can be destroyed: no member has it open, and it has nothing to show to an
  // operator.
  bool is_disused() const {
    return handles_ == 0 && arrived_ == 0 && sets_.empty() && timeline_.steps() == 0;
  }

 private:
  struct Member {
    std::list<PendingOperation> queue;
    std::size_t awaited = 0;  // How many operations in `queue` need an answer.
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
  // Validates each report of `step` against its parameter set, and fills in `step.sets`.
  absl::Status ResolveSets(std::uint32_t member, PendingOperation& step) const;
  // Keep arrived() and the other counts right. Call RemoveFromCounts() before changing a member's
  // head or `left`, and AddToCounts() afterwards.
  void AddToCounts(std::uint32_t member);
  void RemoveFromCounts(std::uint32_t member);

  std::string name_;
  std::vector<std::uint32_t> ranks_;
  bool whole_job_;
  bool lenient_;
  AnswerLog answer_log_;
  Pace pace_;
  WaitEstimator wait_estimator_;
  Timeline timeline_;
  RecordMatcher records_{size()};
  std::vector<Member> members_;
  std::uint32_t arrived_ = 0;
  std::uint32_t handles_ = 0;
  std::uint32_t following_ = 0;
  std::uint32_t departed_ = 0;
  std::uint32_t departed_without_head_ = 0;

  std::map<std::uint32_t, v1::AwaitMatch> awaits_;  // By member.

  std::vector<std::uint32_t> uncompared_;   // Members whose head has not been compared yet.
  std::optional<std::uint32_t> reference_;  // The member that new heads are compared with.
  std::optional<Time> conflict_since_;

  std::map<std::uint32_t, std::shared_ptr<ParameterSet>> sets_;
  std::uint32_t last_set_id_ = 0;
  std::weak_ptr<const v1::Register> latest_registration_;
  std::string latest_registration_bytes_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_GROUP_H_
