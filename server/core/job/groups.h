// All the groups of one job, and the messages that concern them.
#ifndef GRADSYNC_SERVER_CORE_JOB_GROUPS_H_
#define GRADSYNC_SERVER_CORE_JOB_GROUPS_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gradsync/v1/admin.pb.h"
#include "gradsync/v1/worker.pb.h"
#include "server/core/base/clock_types.h"
#include "server/core/detectors/detectors.h"
#include "server/core/state/event_outcome.h"
#include "server/core/state/group.h"
#include "server/core/state/peer_transfers.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// Each handler takes a message from `rank`, and returns INVALID_ARGUMENT if it is malformed.
class Groups {
 public:
  // Both must outlive this.
  Groups(Roster& roster, const v1::Settings& settings, Detectors& detectors)
      : roster_(roster), settings_(settings), detectors_(detectors) {}

  absl::StatusOr<Membership> MembershipOf(std::uint32_t rank, std::uint32_t handle) const;

  absl::Status Open(std::uint32_t rank, const v1::OpenGroup& open);
  absl::Status Close(std::uint32_t rank, std::uint32_t handle);
  absl::Status SetTimeout(std::uint32_t rank, std::uint32_t handle, std::uint64_t timeout_ms);
  absl::Status Submit(std::uint32_t rank, v1::Operation operation, Time now, EventOutcome& outcome);
  absl::Status Release(std::uint32_t rank, const v1::ReleaseSet& release);
  absl::Status Transfer(std::uint32_t rank, const v1::PeerTransfer& transfer, Time now,
                        EventOutcome& outcome);
  absl::Status Resume(std::uint32_t rank, const v1::Resume& resume, Time now,
                      EventOutcome& outcome);
  // Takes the heartbeat's wait and marks, and fills in the answer.
  absl::Status Heartbeat(std::uint32_t rank, const v1::Heartbeat& heartbeat, Time now,
                         v1::Pong& pong);

  // `rank` has left. To be called once for it.
  void OnLeft(std::uint32_t rank, Time now, EventOutcome& outcome);
  void OnTick(Time now, EventOutcome& outcome);

  // Fills in `status.sets`.
  void DescribeSets(v1::JobStatus& status) const;
  // That of the group with the most steps.
  void DescribePace(Time now, v1::JobSummary& summary) const;
  void DescribeTimelines(v1::GetJobResponse& detail) const;

 private:
  // The name, and the ranks unless they are all ranks in order.
  using Key = std::pair<std::string, std::vector<std::uint32_t>>;

  Group& FindOrCreate(Key key);
  // Queues an operation that the coordinator has not had before.
  absl::Status Enqueue(const Membership& membership, v1::Operation operation, Time now);
  absl::Status NoteTransfer(std::uint32_t rank, const v1::PeerTransfer& transfer,
                            EventOutcome& outcome);
  void Forget(const Group& group);

  Roster& roster_;
  const v1::Settings& settings_;
  Detectors& detectors_;
  std::vector<std::unique_ptr<Group>> groups_;  // In order of creation.
  std::map<Key, Group*> by_key_;
  std::size_t membership_count_ = 0;
  PeerTransfers transfers_;
  std::deque<v1::SetStatus> released_sets_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_JOB_GROUPS_H_
