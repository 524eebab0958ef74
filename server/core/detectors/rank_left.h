// Reports a rank that finished or raised while others still needed it.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_RANK_LEFT_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_RANK_LEFT_H_

#include <cstdint>

#include "gradsync/v1/finding.pb.h"
#include "server/core/base/clock_types.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// `rank` has left.
v1::Finding RankLeft(std::uint32_t rank, const Roster& roster, Time now);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_RANK_LEFT_H_
