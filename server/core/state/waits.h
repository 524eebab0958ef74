// What each rank of a job is waiting for.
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

struct Waiting {
  enum class For : std::uint8_t {
    kMembers,  // All of the group's that have not arrived.
    kPeer,     // The other side of a send or a receive.
    kAnyPeer,  // A send from any member of the group.
    kTensors,  // Everyone has arrived.
  };

  // The ranks that it waits for.
  std::vector<std::uint32_t> Awaited() const;

  For what;
  Membership membership;
  std::uint32_t peer = 0;
  Duration age{};  // For how long it is known to have lasted.
  // False for an operation that the rank has begun, and may not be waiting for yet.
  bool blocked = true;
  // Nothing on this rank can give another operation until the wait ends.
  bool certain = false;
  // One of these says what it is.
  const PendingOperation* pending = nullptr;
  const v1::Wait* reported = nullptr;
};

// By rank, the wait that matters most. They point into the roster and its groups.
using Waits = std::vector<std::optional<Waiting>>;

// O(ranks).
Waits FindWaits(const Roster& roster, const PeerTransfers& transfers, Time now);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_WAITS_H_
