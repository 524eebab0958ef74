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

// Such as "all-reduce (sum) of float32 [8]", then InGroup().
std::string DescribeOperation(const PendingOperation& pending, const Group& group);

// For a rank with a `transport_error`. Completes "rank 3: ...".
std::string DescribeTransportFailure(const Rank& rank);

// What a rank is doing or waiting for, or how it ended. Completes "rank 3: ...".
std::string DescribeRank(const Rank& rank, Time now);

// Whether any of `ranks` has sent a stack, and each that has is waiting for a DataLoader.
bool AllWaitForDataLoaders(const Ranks& ranks, const Roster& roster);

// The advice that comes with the framework's collective at the head of a member's queue, if any.
std::optional<std::string> AdviceOfHeads(const Group& group);

// Such as "was killed by SIGKILL (signal 9)" or "exited with code 1".
std::string DescribeExit(const Exit& exit);

// The call or operation that a rank waits at, such as "all_reduce of float32 [8] (train.py:88 in
// main)".
std::string DescribeWait(const Waiting& waiting);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_FINDINGS_DESCRIPTIONS_H_
