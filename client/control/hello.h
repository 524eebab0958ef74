// Builds the message with which a rank or a launcher opens its stream to the coordinator.
#ifndef GRADSYNC_CLIENT_CONTROL_HELLO_H_
#define GRADSYNC_CLIENT_CONTROL_HELLO_H_

#include <map>

#include "absl/status/statusor.h"
#include "gradsync/v1/worker.pb.h"
#include "gradsync/worker.h"

namespace gradsync::internal {

// Returns a rank's hello for its first stream, with a new random incarnation. `has_stacks` says
// whether the rank answers a `StackRequest`. Fails with INVALID_ARGUMENT if `options` are not
// valid.
absl::StatusOr<v1::AttachRequest> RankHello(const WorkerOptions& options, bool has_stacks);
// The same for a launcher. `pids` maps each rank that the launcher started to its process id.
v1::AttachRequest LauncherHello(const WorkerOptions& options, const std::map<int, int>& pids);

// Increments the attempt number in `hello`, so that it can open the process's next stream.
void CountAttempt(v1::AttachRequest& hello);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_CONTROL_HELLO_H_
