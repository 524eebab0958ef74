// Finds jobs that make no progress although their ranks are alive.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_STALL_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_STALL_H_

#include <optional>

#include "gradsync/v1/finding.pb.h"
#include "server/core/clock_types.h"
#include "server/core/group.h"
#include "server/core/rank.h"

namespace gradsync::server {

// Returns a stop if a member has waited out its timeout for an answer. O(members).
std::optional<v1::Finding> CheckStall(const Group& group, const Roster& roster, Time now);

// The stop for a transport failure that nothing else explains.
v1::Finding TransportStall(const Roster& roster, Time now);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_STALL_H_
