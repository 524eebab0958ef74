// Turns the members' operations into a `Ballot`; see vote.proto.
#ifndef GRADSYNC_CLIENT_VOTE_RULES_BALLOT_H_
#define GRADSYNC_CLIENT_VOTE_RULES_BALLOT_H_

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "gradsync/v1/vote.pb.h"

namespace gradsync::internal {

// The job's policies, as far as they change what the vote decides.
struct VotePolicy {
  // The framework's collectives match whatever their kinds and arguments.
  bool tolerates_mismatch = false;
  // A step is refused if some member has no gradient for a parameter that is not frozen.
  bool refuses_missing_gradients = false;
};

v1::Ballot BallotOf(const v1::Operation& operation, std::uint32_t member, VotePolicy policy);

// Checks all of a child's ballot that MergeBallot() and the Decider rely on.
absl::Status ValidateBallot(const v1::Ballot& ballot, std::uint32_t group_size);

// Merges the ballot of the members from `first_later` on into that of the members just before them.
// Returns a refusal if their operations do not match.
std::optional<v1::Refusal> MergeBallot(v1::Ballot later, std::uint32_t first_later,
                                       v1::Ballot& ballot);

// Whether each member sends what each other expects. `sizes` must cover the whole group.
bool SizesFit(const v1::SizeSums& sizes);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_VOTE_RULES_BALLOT_H_
