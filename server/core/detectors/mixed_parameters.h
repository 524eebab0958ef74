// Finds a collective in which the members move different parameters of a watched model. Their
// tensors may be of one size, and the framework would then mix the parameters without an error.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_MIXED_PARAMETERS_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_MIXED_PARAMETERS_H_

#include <optional>

#include "server/core/base/finding_draft.h"
#include "server/core/state/group.h"
#include "server/core/state/rank.h"
#include "server/core/state/watched_models.h"

namespace gradsync::server {

// Requires that every member's head is one of the framework's collectives. Returns a stop if two of
// them have different `contents` of the same model.
std::optional<FindingDraft> CheckContents(const Group& group, const WatchedModels& declared,
                                          const Roster& roster);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_MIXED_PARAMETERS_H_
