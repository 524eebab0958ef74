// Policies, with which a user chooses whether a kind of finding is ignored, gives a warning, or
// stops the job.
#ifndef GRADSYNC_COMMON_POLICY_H_
#define GRADSYNC_COMMON_POLICY_H_

#include <string_view>

#include "absl/status/status.h"
#include "gradsync/v1/finding.pb.h"

namespace gradsync {

// Whether a job can go on after a finding of this kind. Only for such kinds can a policy change the
// action.
bool IsAdjustable(v1::FindingKind kind);

// Parses `text`, such as "straggler=ignore, non-finite=stop", and appends its policies to
// `settings`. A mistake gives INVALID_ARGUMENT, with the valid choices in the message.
absl::Status ParsePolicies(std::string_view text, v1::Settings& settings);

// Returns the action of the last policy for `kind`, or ACTION_UNSPECIFIED if there is none or the
// kind is not adjustable.
v1::Action ActionFor(const v1::Settings& settings, v1::FindingKind kind);

// Whether a policy says to ignore findings of `kind`, or only to warn of them.
bool Tolerates(const v1::Settings& settings, v1::FindingKind kind);

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_POLICY_H_
