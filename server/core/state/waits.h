// Works out what each rank of a job is waiting for. The detectors of deadlocks, stalls and hangs
// read the result.
#ifndef GRADSYNC_SERVER_CORE_STATE_WAITS_H_
#define GRADSYNC_SERVER_CORE_STATE_WAITS_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "server/core/base/clock_types.h"
#include "server/core/state/group.h"
#include "server/core/state/peer_transfers.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// One rank's wait.
struct Waiting {
  enum class For : std::uint8_t {
    kMembers,  // All members of the group that have not reached the operation.
    kPeer,     // The partner of a send or a receive, who has not begun.
    kAnyPeer,  // A send from any member of the group.
    kTensors,  // Only the transport: no rank is known to be late.
  };

  // The ranks that are waited for. Empty for kTensors.
  std::vector<std::uint32_t> Awaited() const;

  For what;
  Membership membership;   // The waiting rank, and the group that it waits in.
  std::uint32_t peer = 0;  // For kPeer, the partner's rank.
  Duration age{};          // How long the wait is known to have lasted.
  // False if the rank has begun an asynchronous operation, and may still be doing other work.
  bool blocked = true;
  // Whether no thread of the rank can send another operation until the wait ends. Only such waits
  // can prove a deadlock.
  bool certain = false;
  // What the rank waits at: a queued operation, or what its heartbeat said. Exactly one is set.
  const PendingOperation* pending = nullptr;
  const v1::Wait* reported = nullptr;
};

// By rank; absent for a rank that is not waiting, is quiet or has ended. The entries point into the
// roster and its groups, so they are valid only until the next event.
using Waits = std::vector<std::optional<Waiting>>;

// Picks one wait for each rank: the oldest operation whose answer the rank awaits, or else the wait
// in its heartbeat, or else an asynchronous operation that other members have not reached. Linear
// in the ranks' memberships.
Waits FindWaits(const Roster& roster, const PeerTransfers& transfers, Time now);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_WAITS_H_
