// What a job has chosen to do about each kind of finding.
#ifndef GRADSYNC_COMMON_POLICY_H_
#define GRADSYNC_COMMON_POLICY_H_

#include <string_view>

#include "absl/status/status.h"
#include "gradsync/v1/finding.pb.h"

namespace gradsync {

// Whether a job can go on after a finding of this kind, and so may choose.
bool IsAdjustable(v1::FindingKind kind);

// Adds the policies in `text`, such as "straggler=ignore, non-finite=stop". INVALID_ARGUMENT lists
// the valid choices.
absl::Status ParsePolicies(std::string_view text, v1::Settings& settings);

// ACTION_UNSPECIFIED if the job has not chosen.
v1::Action ActionFor(const v1::Settings& settings, v1::FindingKind kind);

// Whether the job has chosen not to be stopped for `kind`.
bool Tolerates(const v1::Settings& settings, v1::FindingKind kind);

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_POLICY_H_
