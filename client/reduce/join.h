// Uneven inputs: a rank that is out of data *follows* the other members' steps with zeros, until
// all members are out of data.
#ifndef GRADSYNC_CLIENT_REDUCE_JOIN_H_
#define GRADSYNC_CLIENT_REDUCE_JOIN_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/reduce/reducer.h"

namespace gradsync::internal {

struct JoinOptions {
  bool leave_divisor = false;  // Average over the ranks that still have data.
  bool refuse_uneven = false;  // Fail every rank with OUT_OF_RANGE in place of following.
  Stream stream = nullptr;

  // Called before each step that may be followed. Returns all of the rank's reducers in the group,
  // with their current buffers declared, because the step overwrites those.
  std::function<absl::StatusOr<std::vector<std::shared_ptr<Reducer>>>()> before_step;
  // Called after each before_step(), unless an error came between. May be empty.
  std::function<absl::Status()> after_step;
};

// Follows the other members' next step. `followed` counts the steps that this rank has followed
// already. If all members are out of data instead, returns a member that took the last step.
absl::StatusOr<std::optional<int>> FollowOneStep(GroupClient& group, const JoinOptions& options,
                                                 std::uint64_t followed);

// Follows steps until all members are out of data, and returns a member that took the last step.
absl::StatusOr<int> FollowToTheEnd(GroupClient& group, const JoinOptions& options,
                                   std::uint64_t followed);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_JOIN_H_
