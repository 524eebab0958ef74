// Carries on a group's sequence from what a member that comes back holds.
#ifndef GRADSYNC_SERVER_CORE_JOB_RESUME_H_
#define GRADSYNC_SERVER_CORE_JOB_RESUME_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "gradsync/v1/worker.pb.h"
#include "server/core/state/event_outcome.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// Brings the group up to the member, and the member and all others up to the group, with the
// answers already given. Returns the member's operations that the group has yet to queue. The
// coordinator has had those up to `last_request`. `resumed` is valid.
absl::StatusOr<std::vector<v1::Operation>> Reconcile(const Membership& membership,
                                                     const v1::ResumedGroup& resumed,
                                                     std::uint64_t last_request,
                                                     EventOutcome& outcome);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_JOB_RESUME_H_
