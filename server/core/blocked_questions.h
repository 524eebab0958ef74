// Finds the bypass questions that would deadlock if they were left open.
#ifndef GRADSYNC_SERVER_CORE_BLOCKED_QUESTIONS_H_
#define GRADSYNC_SERVER_CORE_BLOCKED_QUESTIONS_H_

#include <cstdint>

#include "server/core/group.h"
#include "server/core/peer_transfers.h"
#include "server/core/rank.h"

namespace gradsync::server {

// Whether `rank` has begun an operation or a transfer that others have yet to join.
bool IsWaiting(std::uint32_t rank, const Roster& roster, const OpenTransfers& transfers);

// Whether a member that has not arrived in `group` waits elsewhere, directly or through other
// ranks, for one that asks a question there. That question can never become a step. O(ranks).
bool AskerIsAwaitedElsewhere(const Group& group, const Roster& roster,
                             const OpenTransfers& transfers);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_BLOCKED_QUESTIONS_H_
