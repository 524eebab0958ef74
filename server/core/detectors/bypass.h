// The findings about training that bypasses the DDP wrapper, so that gradients are not averaged.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_BYPASS_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_BYPASS_H_

#include <cstdint>
#include <map>
#include <string>

#include "gradsync/v1/finding.pb.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// The stop for replicas that differ after ranks applied gradients that bypassed the wrapper. `set`
// is the parameter set's name. `sites` has, for each of those ranks, the line that called backward.
v1::Finding BypassStop(const std::string& set, const std::map<std::uint32_t, std::string>& sites,
                       const Roster& roster);

// The warning for a job of several ranks in which `rank` made an nn.DataParallel.
v1::Finding DataParallelWarning(std::uint32_t rank, const std::string& call_site,
                                const Roster& roster);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_BYPASS_H_
