// Finds torch.distributed calls whose tensors do not fit together across ranks.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_COLLECTIVE_ARGUMENTS_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_COLLECTIVE_ARGUMENTS_H_

#include <optional>

#include "server/core/base/finding_draft.h"
#include "server/core/state/group.h"
#include "server/core/state/peer_transfers.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// Compares the kind of call, dtypes, sizes and shapes. Requires that every member's head is one of
// the framework's collectives. Linear in the members, or quadratic if the sizes vary by member.
std::optional<FindingDraft> CheckArguments(const Group& group, const Roster& roster);

// The finding for a send whose size does not fit its receive.
FindingDraft TransferSizeFinding(const TransferSizeMismatch& mismatch, const Roster& roster);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_COLLECTIVE_ARGUMENTS_H_
