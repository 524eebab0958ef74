// The findings about training that bypasses the wrapper, and so synchronises no ranks.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_BYPASS_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_BYPASS_H_

#include <cstdint>
#include <map>
#include <string>

#include "gradsync/v1/finding.pb.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// The replicas of the set named `set` differ, after ranks have applied gradients that bypassed its
// wrapper. `sites` has the line of that backward for each of those ranks.
v1::Finding BypassStop(const std::string& set, const std::map<std::uint32_t, std::string>& sites,
                       const Roster& roster);

v1::Finding DataParallelWarning(std::uint32_t rank, const std::string& call_site,
                                const Roster& roster);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_BYPASS_H_
