// The digests by which members compare their operations. See `Claim` in vote.proto.
#ifndef GRADSYNC_CLIENT_VOTE_RULES_CLAIMS_H_
#define GRADSYNC_CLIENT_VOTE_RULES_CLAIMS_H_

#include <cstdint>
#include <optional>
#include <string_view>

#include "gradsync/v1/vote.pb.h"

namespace gradsync::internal {

// What a claim is about. A `Claim.subject` has one of these in its highest byte.
enum class Topic : std::uint8_t {
  kOperation = 1,
  kSteppedSets,
  kSignature,
  kDtype,
  kShape,       // One subject for each number of dimensions.
  kContents,    // One subject for each watched model.
  kParameters,  // One subject for each parameter set.
  kBuffers,     // Likewise.
};

// Equal in all processes that run the same release.
std::uint64_t HashOf(std::string_view bytes);
// Both leave out the memory layout, in which members may differ.
std::uint64_t HashOf(const v1::Parameters& parameters);
std::uint64_t HashOf(const v1::Buffers& buffers);

std::uint64_t SubjectOf(Topic topic, std::uint64_t which = 0);

// Adds a claim to `ballot`. If the ballot has another value for the subject, returns the refusal
// that names the two members.
std::optional<v1::Refusal> AddClaim(std::uint64_t subject, std::uint64_t value,
                                    std::uint32_t member, v1::Ballot& ballot);

// The value that `ballot` claims for `subject`, if any.
std::optional<std::uint64_t> FindClaim(const v1::Ballot& ballot, std::uint64_t subject);

v1::Refusal NewRefusal(v1::RefusalReason reason, std::string_view detail = {});

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_VOTE_RULES_CLAIMS_H_
