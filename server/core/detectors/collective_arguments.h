// Finds calls of the framework whose tensors do not fit together.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_COLLECTIVE_ARGUMENTS_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_COLLECTIVE_ARGUMENTS_H_

#include <optional>

#include "server/core/base/finding_draft.h"
#include "server/core/state/group.h"
#include "server/core/state/peer_transfers.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// Every member's head is one of the framework's collectives. Linear in the counts that they give.
std::optional<FindingDraft> CheckArguments(const Group& group, const Roster& roster);

FindingDraft TransferSizeFinding(const TransferSizeMismatch& mismatch, const Roster& roster);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_COLLECTIVE_ARGUMENTS_H_
