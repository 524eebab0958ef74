// The messages that open a stream.
#ifndef GRADSYNC_CLIENT_CONTROL_HELLO_H_
#define GRADSYNC_CLIENT_CONTROL_HELLO_H_

#include <map>

#include "absl/status/statusor.h"
#include "gradsync/v1/worker.pb.h"
#include "gradsync/worker.h"

namespace gradsync::internal {

// Each is for a first attempt, under a new incarnation. INVALID_ARGUMENT for bad options.
absl::StatusOr<v1::AttachRequest> RankHello(const WorkerOptions& options, bool has_stacks);
// `pids` has the process of each rank that the launcher started.
v1::AttachRequest LauncherHello(const WorkerOptions& options, const std::map<int, int>& pids);

// Makes `hello` that of the process's next stream.
void CountAttempt(v1::AttachRequest& hello);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_CONTROL_HELLO_H_
