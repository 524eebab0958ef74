// Tells what became of a backward that went round the wrapper.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_BYPASS_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_BYPASS_H_

#include <string>

#include "gradsync/v1/finding.pb.h"
#include "server/core/detectors/evidence.h"
#include "server/core/rank.h"

namespace gradsync::server {

// `ranks`, in any order, bypassed the wrapper of the set named `set`.
v1::Finding BypassNote(const std::string& set, Ranks ranks, bool synchronised,
                       const Roster& roster);

v1::Finding DataParallelWarning(std::uint32_t rank, const std::string& call_site,
                                const Roster& roster);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_BYPASS_H_
