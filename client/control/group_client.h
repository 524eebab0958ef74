#ifndef GRADSYNC_CLIENT_CONTROL_GROUP_CLIENT_H_
#define GRADSYNC_CLIENT_CONTROL_GROUP_CLIENT_H_

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/control/coordinator_client.h"
#include "gradsync/v1/operation.pb.h"

namespace gradsync::internal {

class Reducer;

// This rank's end of one group's sequence of operations. Thread-safe.
class GroupClient {
 public:
  // `ranks` are in member order. `timeout` bounds a wait for another member.
  static absl::StatusOr<std::shared_ptr<GroupClient>> Open(std::shared_ptr<CoordinatorClient> link,
                                                           std::string name, std::vector<int> ranks,
                                                           std::chrono::milliseconds timeout);

  ~GroupClient() { link_->ReleaseHandle(handle_); }
  GroupClient(const GroupClient&) = delete;
  GroupClient& operator=(const GroupClient&) = delete;

  [[nodiscard]] const std::shared_ptr<CoordinatorClient>& link() const { return link_; }
  [[nodiscard]] std::uint32_t handle() const { return handle_; }
  [[nodiscard]] int member() const { return member_; }
  [[nodiscard]] int size() const { return static_cast<int>(ranks_.size()); }

  // Replaces the timeout that the group was opened with.
  void SetTimeout(std::chrono::milliseconds timeout);

  // An order of groups on which all ranks agree.
  [[nodiscard]] bool Precedes(const GroupClient& other) const;

  // Takes the next place in the sequence, and returns the request to await.
  std::uint64_t Submit(v1::Operation operation);

  // Submits, and waits for the answer.
  absl::StatusOr<v1::Answer> Ask(v1::Operation operation);

  // An operation that gives every member's value.
  absl::StatusOr<std::vector<std::string>> Exchange(std::string value);

  // For ActivityTracker: a wait for this group's tensors.
  [[nodiscard]] v1::Wait WaitFor(std::string_view description) const;

  // The group's sets, which a joined rank must follow.
  void Add(std::uint32_t id, const std::shared_ptr<Reducer>& set);
  void Release(std::uint32_t id);
  [[nodiscard]] std::map<std::uint32_t, std::shared_ptr<Reducer>> Sets() const;

 private:
  GroupClient() = default;

  std::shared_ptr<CoordinatorClient> link_;
  std::string name_;
  std::vector<int> ranks_;
  std::uint32_t handle_ = 0;
  int member_ = 0;

  mutable std::mutex mutex_;
  std::map<std::uint32_t, std::weak_ptr<Reducer>> sets_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_CONTROL_GROUP_CLIENT_H_
