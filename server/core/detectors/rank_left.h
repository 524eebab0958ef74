// The finding for a rank that finished or raised an error while other ranks still needed it.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_RANK_LEFT_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_RANK_LEFT_H_

#include <cstdint>

#include "gradsync/v1/finding.pb.h"
#include "server/core/base/clock_types.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// Requires `roster[rank].left()`. Says what the other ranks needed the rank for, if that is known.
v1::Finding RankLeft(std::uint32_t rank, const Roster& roster, Time now);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_RANK_LEFT_H_
