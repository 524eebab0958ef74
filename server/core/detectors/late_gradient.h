// The finding for a step that would have to send a bucket again, although the bucket's gradients
// were averaged in place. decide/late_gradients.h has the rule.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_LATE_GRADIENT_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_LATE_GRADIENT_H_

#include "gradsync/v1/finding.pb.h"
#include "server/core/state/group.h"
#include "server/core/state/late_gradients.h"
#include "server/core/state/parameter_set.h"
#include "server/core/state/rank.h"
#include "server/core/state/step_record.h"

namespace gradsync::server {

// `lost` is from FindLostGradients(), and is not empty.
v1::Finding LateGradientStop(const LostGradients& lost, const ParameterSet& set, Reports reports,
                             const Group& group, const Roster& roster);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_LATE_GRADIENT_H_
