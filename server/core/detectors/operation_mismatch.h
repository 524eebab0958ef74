// The finding for members of a group that are at different operations. decide/matching.h has the
// rule.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_OPERATION_MISMATCH_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_OPERATION_MISMATCH_H_

#include "gradsync/v1/finding.pb.h"
#include "gradsync/v1/operation.pb.h"
#include "server/core/base/clock_types.h"
#include "server/core/state/group.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// The stop for a group whose heads do not match, or whose steps report different parameter sets.
// Blames the members that are in the minority.
v1::Finding OperationMismatch(const Group& group, const Roster& roster, Time now);

// The stop for members that are all at the same step, but differ in `Step.launch_order`.
v1::Finding LaunchOrderMismatch(const Group& group, const Roster& roster);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_OPERATION_MISMATCH_H_
