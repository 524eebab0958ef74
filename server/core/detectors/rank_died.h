// The finding for a rank that ended without a goodbye. FirstCause decides when to give it.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_RANK_DIED_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_RANK_DIED_H_

#include <cstdint>

#include "gradsync/v1/finding.pb.h"
#include "server/core/base/clock_types.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// Requires that `rank` is dead, or that its stream broke just before its peers failed.
v1::Finding RankDied(std::uint32_t rank, const Roster& roster, Time now);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_RANK_DIED_H_
