// The findings for ranks whose models differ. decide/matching.h has the rule.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_MODEL_MISMATCH_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_MODEL_MISMATCH_H_

#include "gradsync/v1/finding.pb.h"
#include "server/core/state/group.h"
#include "server/core/state/parameter_set.h"
#include "server/core/state/rank.h"
#include "server/core/state/step_record.h"

namespace gradsync::server {

// The stop for a group whose heads are all registrations, of models that differ.
v1::Finding RegistrationMismatch(const Group& group, const Roster& roster);

// The stop for a step in which the members' models have come to differ, so that DeclarationsAgree()
// is false.
v1::Finding RedeclarationMismatch(const ParameterSet& set, Reports reports, const Group& group,
                                  const Roster& roster);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_MODEL_MISMATCH_H_
