// One group of ranks, as this rank addresses it in the vote and to the coordinator.
#ifndef GRADSYNC_CLIENT_CONTROL_GROUP_CLIENT_H_
#define GRADSYNC_CLIENT_CONTROL_GROUP_CLIENT_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/control/coordinator_client.h"
#include "gradsync/v1/operation.pb.h"

namespace gradsync::internal {

// All members give a group the same operations in the same order, and the vote matches them
// by their sequence numbers. Thread-safe.
class GroupClient {
 public:
  // `ranks` are in member order. The job stops when a member has waited `timeout` for another.
  static absl::StatusOr<std::shared_ptr<GroupClient>> Open(
      std::shared_ptr<CoordinatorClient> coordinator, std::string name, std::vector<int> ranks,
      std::chrono::milliseconds timeout);

  ~GroupClient();
  GroupClient(const GroupClient&) = delete;
  GroupClient& operator=(const GroupClient&) = delete;

  [[nodiscard]] const std::shared_ptr<CoordinatorClient>& coordinator() const {
    return coordinator_;
  }
  // The number by which this rank's messages name the group.
  [[nodiscard]] std::uint32_t handle() const { return handle_; }
  [[nodiscard]] int member() const { return member_; }
  [[nodiscard]] int size() const { return static_cast<int>(ranks_.size()); }

  [[nodiscard]] int RankOf(std::uint32_t member) const { return ranks_[member]; }

  // Replaces the timeout that the group was opened with.
  void SetTimeout(std::chrono::milliseconds timeout);

  // Orders groups by name and ranks, so that all ranks sort them alike.
  [[nodiscard]] bool Precedes(const GroupClient& other) const;

  // Gives the operation the group's next sequence number, and returns the request to await.
  std::uint64_t Submit(v1::Operation operation);

  // Waits for the answer to `request`, a result of Submit(). CoordinatorClient::Await() describes
  // `transport_health`.
  absl::StatusOr<v1::Answer> Await(std::uint64_t request, const Poll& transport_health = {});

  // Waits until all members are known to have made `request`, an operation that is not awaited.
  absl::Status AwaitMatch(std::uint64_t request);

  // A caller that submits operations without awaiting them must test is_far_ahead() before each,
  // and if that is true call AwaitOthers(). That bounds the memory of a rank that never waits.
  [[nodiscard]] bool is_far_ahead() const;
  absl::Status AwaitOthers();

  // Submits the operation, and waits for its answer.
  absl::StatusOr<v1::Answer> Ask(v1::Operation operation);

  // An operation of the group that returns every member's `value`.
  absl::StatusOr<v1::Exchanged> Exchange(std::string value);

  // Describes a wait for this group's other members, for ActivityTracker to report in heartbeats.
  [[nodiscard]] v1::Wait WaitFor(std::string_view description) const;

  // Notes that this rank has dropped the parameter set with this id.
  void ReleaseSet(std::uint32_t id);

 private:
  GroupClient() = default;

  std::shared_ptr<CoordinatorClient> coordinator_;
  std::string name_;
  std::vector<int> ranks_;
  std::uint32_t handle_ = 0;
  int member_ = 0;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_CONTROL_GROUP_CLIENT_H_
