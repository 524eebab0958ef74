// Matches the heads of a group's queues, and answers them.
#ifndef GRADSYNC_SERVER_CORE_SEQUENCE_H_
#define GRADSYNC_SERVER_CORE_SEQUENCE_H_

#include <chrono>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "gradsync/v1/finding.pb.h"
#include "gradsync/v1/operation.pb.h"
#include "server/core/clock_types.h"
#include "server/core/group.h"
#include "server/core/rank.h"

namespace gradsync::server {

// A mismatch is reported when all members have arrived, since only then is it known who is the odd
// one out, but it waits no longer than this for them.
inline constexpr Duration kMismatchGrace = std::chrono::seconds(1);

// What came of advancing a group.
struct Progress {
  std::vector<std::pair<std::uint32_t, v1::Answer>> answers;  // Each with its rank.
  std::vector<v1::Finding> notes;
  std::optional<v1::Finding> stop;
  // A group whose members wait for an operation that one who has left never gave.
  const Group* deserted = nullptr;
};

// Completes every operation that can be completed. O(1) if there is none.
void Advance(Group& group, Roster& roster, Time now, Progress& progress);

// Answers the questions that are the heads of `members` with empty verdicts. Advance() must follow.
void DeclineQuestions(Group& group, const std::vector<std::uint32_t>& members, const Roster& roster,
                      Progress& progress);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_SEQUENCE_H_
