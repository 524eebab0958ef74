// Continues a group's sequence of operations from the state that a reconnecting member sends.
#ifndef GRADSYNC_SERVER_CORE_JOB_RESUME_H_
#define GRADSYNC_SERVER_CORE_JOB_RESUME_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "gradsync/v1/worker.pb.h"
#include "server/core/state/event_outcome.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// Merges what the member knows, which is validated, into its group. Then every member's operations
// that turn out to be complete are given the answers that they had before. Returns the member's
// operations that still have to be queued: those that are not complete and whose request is above
// `last_request`, the highest that the coordinator has had from the rank.
absl::StatusOr<std::vector<v1::Operation>> Reconcile(const Membership& membership,
                                                     const v1::ResumedGroup& resumed,
                                                     std::uint64_t last_request,
                                                     EventOutcome& outcome);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_JOB_RESUME_H_
