// Finds ranks whose models differ.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_MODEL_MISMATCH_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_MODEL_MISMATCH_H_

#include <optional>
#include <span>

#include "gradsync/v1/finding.pb.h"
#include "gradsync/v1/operation.pb.h"
#include "server/core/state/group.h"
#include "server/core/state/parameter_set.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// Whether names, shapes, dtypes and the backend agree.
bool SameModel(const v1::Register& a, const v1::Register& b);

// The finding for a group whose heads are all registrations, of models that differ.
v1::Finding RegistrationMismatch(const Group& group, const Roster& roster);

// Compares what each member declares now, or else last agreed on. `reports` is by member, with
// null for one that follows.
std::optional<v1::Finding> CheckRedeclaration(const ParameterSet& set,
                                              std::span<const v1::SetReport* const> reports,
                                              const Group& group, const Roster& roster);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_MODEL_MISMATCH_H_
