// A group's members, their queues of operations, and its parameter sets. What the heads of the
// queues add up to is decided in sequence.h.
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
#include "gradsync/v1/operation.pb.h"
#include "server/core/base/clock_types.h"
#include "server/core/decide/step_times.h"
#include "server/core/state/answer_log.h"
#include "server/core/state/pace.h"
#include "server/core/state/parameter_set.h"
#include "server/core/state/timeline.h"

namespace gradsync::server {

// Bytes that count towards a total for as long as this lives.
struct ReleaseBytes {
  void operator()(std::uint64_t* total) const { *total -= bytes; }
  std::uint64_t bytes;
};
using ByteReservation = std::unique_ptr<std::uint64_t, ReleaseBytes>;

// An operation that has not been matched yet.
struct PendingOperation {
  bool needs_answer() const { return IsAnswered(operation); }

  v1::Operation operation;
  // Stands in for the operation's, which keeps only its name. Members that declare the same share
  // it.
  std::shared_ptr<const v1::Register> registration;
  Time since;
  // For a step, the set of each report. Shared, because members may release it meanwhile.
  std::vector<std::shared_ptr<ParameterSet>> sets;
  ByteReservation reservation;
};

class Group {
 public:
  // `ranks` is by member. In a `lenient` group, any two of the framework's collectives match.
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

  // Queues an operation, or returns INVALID_ARGUMENT and changes nothing. It counts towards
  // `queued_bytes`, which is its rank's and must outlive the group.
  absl::Status Push(std::uint32_t member, v1::Operation operation, std::uint64_t& queued_bytes,
                    Time now);
  // Removes the head of a queue that has one.
  void Pop(std::uint32_t member);
  // Notes that `member` will give nothing more. If it `raised`, it no longer takes part in the
  // operations whose answers it was waiting for.
  void Leave(std::uint32_t member, bool raised);

  // Null if the member's queue is empty.
  const PendingOperation* head(std::uint32_t member) const;
  std::size_t depth(std::uint32_t member) const { return members_[member].queue.size(); }
  // The member's oldest operation that awaits an answer, or null.
  const PendingOperation* awaited(std::uint32_t member) const;
  bool has_left(std::uint32_t member) const { return members_[member].left; }

  // How long the member waits for an answer here.
  Duration timeout(std::uint32_t member) const { return members_[member].timeout; }
  void SetTimeout(std::uint32_t member, Duration timeout) { members_[member].timeout = timeout; }

  // Counts of members.
  std::uint32_t arrived() const { return arrived_; }  // With a head.
  std::uint32_t following() const { return following_; }
  std::uint32_t departed() const { return departed_; }
  std::uint32_t departed_without_head() const { return departed_without_head_; }

  // Since when two heads have been known not to belong together, if they have.
  std::optional<Time> conflict_since() const { return conflict_since_; }
  // Compares the heads that are new since the last call with the others.
  void CompareHeads(Time now);

  ParameterSet& AddSet(const v1::Register& registration);
  // Returns the set if that was its last holder. The group then forgets it.
  absl::StatusOr<std::shared_ptr<ParameterSet>> ReleaseSet(std::uint32_t member, std::uint32_t id);
  // Takes on a valid set that `member` holds, unless the group's is as new.
  void RestoreSet(std::uint32_t member, const v1::ResumedSet& resumed_set);
  // Does so for all the sets of a member that comes back, and notes which it has released.
  void RestoreSets(std::uint32_t member, const v1::ResumedGroup& resumed);
  const std::map<std::uint32_t, std::shared_ptr<ParameterSet>>& sets() const { return sets_; }

  // Counts the handles by which members know the group.
  void AddHandle() { ++handles_; }
  void RemoveHandle() { --handles_; }
  // Whether no member knows the group, and it has nothing to show to an operator.
  bool is_disused() const {
    return handles_ == 0 && arrived_ == 0 && sets_.empty() && timeline_.steps() == 0;
  }

 private:
  struct Member {
    std::list<PendingOperation> queue;
    std::size_t awaited = 0;  // Operations in `queue` that are answered.
    bool left = false;
    Duration timeout{};
    // When it came back, it had released the sets up to this id that it did not bring.
    std::uint32_t last_set_resumed = 0;
  };

  absl::StatusOr<std::shared_ptr<ParameterSet>> FindUnreleasedSet(std::uint32_t member,
                                                                  std::uint32_t id) const;
  void ShareRegistration(PendingOperation& pending);
  absl::Status ResolveSets(std::uint32_t member, PendingOperation& step) const;
  // Add a member's state to the counts, and take it out again, around each change to its head.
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
  std::vector<Member> members_;
  std::uint32_t arrived_ = 0;
  std::uint32_t handles_ = 0;
  std::uint32_t following_ = 0;
  std::uint32_t departed_ = 0;
  std::uint32_t departed_without_head_ = 0;

  std::vector<std::uint32_t> uncompared_;   // Members with a new head.
  std::optional<std::uint32_t> reference_;  // The member that they are compared with.
  std::optional<Time> conflict_since_;

  std::map<std::uint32_t, std::shared_ptr<ParameterSet>> sets_;
  std::uint32_t last_set_id_ = 0;
  std::weak_ptr<const v1::Register> latest_registration_;
  std::string latest_registration_bytes_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_GROUP_H_
