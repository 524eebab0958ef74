// Converts a finding of the protocol into what users of the library see: a gradsync::Finding, or an
// absl::Status that carries one.
#ifndef GRADSYNC_CLIENT_CONTROL_FINDING_STATUS_H_
#define GRADSYNC_CLIENT_CONTROL_FINDING_STATUS_H_

#include "absl/status/status.h"
#include "gradsync/finding.h"
#include "gradsync/v1/finding.pb.h"

namespace gradsync::internal {

// Returns an ABORTED status whose message is the text of `finding`, and from which FindingOf() can
// recover the finding.
absl::Status StatusOf(const v1::Finding& finding);

Finding PublicFinding(const v1::Finding& finding);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_CONTROL_FINDING_STATUS_H_
