// Reports a rank whose process is gone.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_RANK_DIED_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_RANK_DIED_H_

#include <cstdint>

#include "gradsync/v1/finding.pb.h"
#include "server/core/base/clock_types.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// `rank` is dead, or its stream broke just before its peers failed.
v1::Finding RankDied(std::uint32_t rank, const Roster& roster, Time now);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_RANK_DIED_H_
