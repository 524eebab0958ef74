// Keeps a v1::ResumedSet, the state of a parameter set that a rank replays to a coordinator, up to
// date with the coordinator's answers.
#ifndef GRADSYNC_COMMON_RESUMED_SET_H_
#define GRADSYNC_COMMON_RESUMED_SET_H_

#include "gradsync/v1/worker.pb.h"

namespace gradsync {

// Returns the state of a parameter set just after its registration.
v1::ResumedSet NewResumedSet(const v1::Register& registration, const v1::Registered& registered);

// Applies `verdict` to `set`. `operation` is the member's step or follow that the verdict answered.
void AdvanceResumedSet(const v1::Operation& operation, const v1::SetVerdict& verdict,
                       v1::ResumedSet& set);

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_RESUMED_SET_H_
