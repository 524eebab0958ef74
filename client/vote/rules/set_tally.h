// Turns the members' reports of one parameter set into a `SetTally`; see vote.proto.
#ifndef GRADSYNC_CLIENT_VOTE_RULES_SET_TALLY_H_
#define GRADSYNC_CLIENT_VOTE_RULES_SET_TALLY_H_

#include <cstdint>

#include "gradsync/v1/vote.pb.h"

namespace gradsync::internal {

v1::SetTally TallyOf(const v1::SetReport& report, std::uint32_t member);

// Merges the tally of the members from `first_later` on into that of the members just before them.
void MergeTally(const v1::SetTally& later, std::uint32_t first_later, v1::SetTally& tally);

// Adjusts `tally` for the members from `first_later` on, who all follow the step.
void AppendFollowers(std::uint32_t first_later, v1::SetTally& tally);
// Adjusts `tally` for members just before its own, who all follow the step.
void PrependFollowers(v1::SetTally& tally);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_VOTE_RULES_SET_TALLY_H_
