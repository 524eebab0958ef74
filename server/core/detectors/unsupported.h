// The finding for a rank that ended because gradsync refused something that its script uses.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_UNSUPPORTED_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_UNSUPPORTED_H_

#include <cstdint>

#include "gradsync/v1/finding.pb.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// `rank` has said goodbye with the refusal as its error.
v1::Finding UnsupportedUse(std::uint32_t rank, const Roster& roster);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_UNSUPPORTED_H_
