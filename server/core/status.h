// Puts the core's state into the terms of the admin service.
#ifndef GRADSYNC_SERVER_CORE_STATUS_H_
#define GRADSYNC_SERVER_CORE_STATUS_H_

#include "gradsync/v1/admin.pb.h"
#include "server/core/clock_types.h"
#include "server/core/rank.h"

namespace gradsync::server {

v1::RankStatus StatusOf(const Rank& rank, Time now);

// Such as "running".
const char* StateName(v1::JobState state);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATUS_H_
