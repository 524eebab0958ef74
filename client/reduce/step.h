// The end of a backward: one report and one verdict for each group that it reached.
#ifndef GRADSYNC_CLIENT_REDUCE_STEP_H_
#define GRADSYNC_CLIENT_REDUCE_STEP_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/reduce/reducer.h"

namespace gradsync::internal {

struct Participant {
  std::shared_ptr<Reducer> reducer;
  Role role = Role::kStep;
  Stream stream = nullptr;
};

// Reports all the sets before waiting for anything, and then finishes them one by one, in an order
// that all ranks share. `prepare` gets the position of each set, between Accept() and Complete(),
// to give it the memory that its verdict calls for. Fails with OUT_OF_RANGE, writing nothing, if a
// joined rank refuses uneven inputs.
absl::Status FinishBackward(std::span<const Participant> participants,
                            const std::function<absl::Status(std::size_t)>& prepare);

struct JoinOptions {
  bool leave_divisor = false;  // Average over the ranks that still have data.
  bool refuse_uneven = false;  // Fail every rank with OUT_OF_RANGE in place of following.
};

// Buckets that left before a backward threw hold real gradients, and only a report can have them
// redone. Skips that step, and returns whether there was one.
absl::StatusOr<bool> SkipOpenSteps(GroupClient& group, JoinOptions options, Stream stream);

// Follows the other members' next step with zeros, after `followed` others. If all are out of data
// instead, returns a member that took the last step. No step may be open, and the group's sets must
// have declared their current buffers.
absl::StatusOr<std::optional<int>> FollowStep(GroupClient& group, JoinOptions options,
                                              std::uint64_t followed, Stream stream);

// Does both, until all are out of data.
absl::StatusOr<int> FollowSteps(GroupClient& group, JoinOptions options, Stream stream);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_STEP_H_
