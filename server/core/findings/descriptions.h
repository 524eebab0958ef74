// Puts ranks, operations and waits into words, for findings and for the status of a job.
#ifndef GRADSYNC_SERVER_CORE_FINDINGS_DESCRIPTIONS_H_
#define GRADSYNC_SERVER_CORE_FINDINGS_DESCRIPTIONS_H_

#include <optional>
#include <string>

#include "server/core/base/clock_types.h"
#include "server/core/findings/evidence.h"
#include "server/core/state/group.h"
#include "server/core/state/rank.h"
#include "server/core/state/waits.h"

namespace gradsync::server {

// Such as " in group \"1\""; empty for the default group, "world", and for one with no name.
std::string InGroup(const Group& group);

// Such as "all_reduce of float32 [8] (train.py:88 in main)".
std::string DescribeCall(const std::string& description, const std::string& call_site);

// Such as "an all-reduce (sum) of float32 [8]", followed by InGroup().
std::string DescribeOperation(const PendingOperation& pending, const Group& group);

// The text after "rank 3: " for a rank that has a `transport_error`.
std::string DescribeTransportFailure(const Rank& rank);

// The text after "rank 3: ": what the rank is doing or waiting for, or how it ended.
std::string DescribeRank(const Rank& rank, Time now);

// Whether at least one of `ranks` has sent a stack, and all that have were waiting for a
// DataLoader.
bool AllWaitForDataLoaders(const Ranks& ranks, const Roster& roster);

// The first `FrameworkCollective.advice` among the operations that the group's members are at, if
// any.
std::optional<std::string> AdviceOfHeads(const Group& group);

// Such as "was killed by SIGKILL (signal 9)" or "exited with code 1".
std::string DescribeExit(const Exit& exit);

// The call or operation that a rank waits at, such as "all_reduce of float32 [8] (train.py:88 in
// main)".
std::string DescribeWait(const Waiting& waiting);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_FINDINGS_DESCRIPTIONS_H_
