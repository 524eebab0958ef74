#ifndef GRADSYNC_CLIENT_CONTROL_FINDING_STATUS_H_
#define GRADSYNC_CLIENT_CONTROL_FINDING_STATUS_H_

#include "absl/status/status.h"
#include "gradsync/finding.h"
#include "gradsync/v1/finding.pb.h"

namespace gradsync::internal {

// The ABORTED status from which FindingOf() recovers `finding`.
absl::Status StatusOf(const v1::Finding& finding);

Finding PublicFinding(const v1::Finding& finding);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_CONTROL_FINDING_STATUS_H_
