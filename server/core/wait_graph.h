// Who waits for whom, across groups and peer transfers.
#ifndef GRADSYNC_SERVER_CORE_WAIT_GRAPH_H_
#define GRADSYNC_SERVER_CORE_WAIT_GRAPH_H_

#include <cstdint>

#include "server/core/group.h"
#include "server/core/peer_transfers.h"
#include "server/core/rank.h"

namespace gradsync::server {

// Whether `rank` has begun an operation or a transfer that others have yet to join.
bool IsWaiting(std::uint32_t rank, const Roster& roster, const PeerTransfers& transfers);

// Whether a member that has not arrived in `group` waits elsewhere, directly or through other
// ranks, for one that asks a question there. That question can never become a step. O(ranks).
bool AskerIsAwaitedElsewhere(const Group& group, const Roster& roster,
                             const PeerTransfers& transfers);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_WAIT_GRAPH_H_
