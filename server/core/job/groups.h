// All the groups of one job, and the handlers of the messages that concern a group.
#ifndef GRADSYNC_SERVER_CORE_JOB_GROUPS_H_
#define GRADSYNC_SERVER_CORE_JOB_GROUPS_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gradsync/v1/admin.pb.h"
#include "gradsync/v1/worker.pb.h"
#include "server/core/base/clock_types.h"
#include "server/core/detectors/detectors.h"
#include "server/core/state/event_outcome.h"
#include "server/core/state/gaps.h"
#include "server/core/state/group.h"
#include "server/core/state/peer_transfers.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// Each handler takes a message from `rank`, and returns INVALID_ARGUMENT if the message is
// malformed. Findings are added to `outcome`.
class Groups {
 public:
  // The three arguments belong to the job, and must outlive this object.
  Groups(Roster& roster, const v1::Settings& settings, Detectors& detectors)
      : roster_(roster), settings_(settings), detectors_(detectors) {}

  // Looks up a handle that `rank` has opened.
  absl::StatusOr<Membership> MembershipOf(std::uint32_t rank, std::uint32_t handle) const;

  absl::Status Open(std::uint32_t rank, const v1::OpenGroup& open);
  absl::Status Close(std::uint32_t rank, std::uint32_t handle);
  absl::Status SetTimeout(std::uint32_t rank, std::uint32_t handle, std::uint64_t timeout_ms);
  // Queues an operation, and completes all operations of its group that every member has now
  // reached. Here and below, `sent` is when the rank queued the message.
  absl::Status Submit(std::uint32_t rank, v1::Operation operation, Time sent, Time now,
                      EventOutcome& outcome);
  // Counts a backward of a rank that has no wrapper. Once all members have sent their records of
  // it, the backward is a step of the group.
  absl::Status Record(std::uint32_t rank, const v1::BackwardRecord& record, Time sent,
                      EventOutcome& outcome);
  // Takes a `ReleaseSet`, `NewPlan` or `Fingerprint` of the group `handle`, in its turn among the
  // rank's operations.
  absl::Status OnSetMessage(std::uint32_t rank, std::uint32_t handle,
                            const v1::AttachRequest& message, EventOutcome& outcome);
  absl::Status Refused(std::uint32_t rank, std::uint32_t handle, Time now, EventOutcome& outcome);
  // Ignores a mark of a group that is not open.
  void Mark(std::uint32_t rank, const v1::GroupMark& mark);
  absl::Status Transfer(std::uint32_t rank, const v1::PeerTransfer& transfer, Time sent,
                        EventOutcome& outcome);
  // Takes over the groups, operations and transfers of a rank that reconnects.
  absl::Status Resume(std::uint32_t rank, const v1::Resume& resume, Time now,
                      EventOutcome& outcome);
  // Notes what the rank is blocked on.
  absl::Status Heartbeat(std::uint32_t rank, const v1::Heartbeat& heartbeat, Time now);

  // Tells the rank's groups that it has left the job. To be called at most once for each rank.
  void OnLeft(std::uint32_t rank, Time now, EventOutcome& outcome);
  // Calls Sequence::CatchUp() for each group.
  void CatchUp(Time now, EventOutcome& outcome);
  void OnTick(Time now, EventOutcome& outcome);

  // Fills in `status.sets` and `status.gaps`.
  void DescribeSets(v1::JobStatus& status) const;
  // Fills in the times of `summary`. Those of a step and its wait are from the group with the most
  // steps.
  void DescribePace(Time now, v1::JobSummary& summary) const;
  void DescribeTimelines(v1::GetJobResponse& detail) const;

 private:
  // A group's name, ranks and instance, as in `OpenGroup`.
  using Key = std::tuple<std::string, std::vector<std::uint32_t>, std::uint32_t>;

  Group& FindOrCreate(Key key);
  // Queues an operation, without trying to complete it.
  absl::Status Enqueue(const Membership& membership, v1::Operation operation, Time sent);
  // Calls Sequence::Advance(), or if `catches_up`, Sequence::CatchUp().
  void Advance(Group& group, bool catches_up, Time now, EventOutcome& outcome);
  void ApplyHeld(Group& group, const HeldMessages& held, EventOutcome& outcome);
  absl::Status ApplyToSet(const Membership& membership, const v1::AttachRequest& message,
                          EventOutcome& outcome);
  absl::Status ResumeGroup(std::uint32_t rank, const v1::ResumedGroup& resumed, Time now,
                           EventOutcome& outcome);
  absl::Status NoteTransfer(std::uint32_t rank, const v1::PeerTransfer& transfer,
                            EventOutcome& outcome);
  // Destroys a group that no member has open any more.
  void Forget(const Group& group);

  Roster& roster_;
  const v1::Settings& settings_;
  Detectors& detectors_;
  std::vector<std::unique_ptr<Group>> groups_;  // In order of creation.
  std::map<Key, Group*> by_key_;
  std::size_t membership_count_ = 0;  // The sum of the groups' sizes.
  PeerTransfers transfers_;
  Gaps gaps_;
  std::uint64_t resumed_steps_ = 0;  // The most steps that any `Resume` has told of.
  // The final status of the last few parameter sets that were released, for operators.
  std::deque<v1::SetStatus> released_sets_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_JOB_GROUPS_H_
