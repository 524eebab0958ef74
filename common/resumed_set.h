// Follows a set's state through the answers that concern it.
#ifndef GRADSYNC_COMMON_RESUMED_SET_H_
#define GRADSYNC_COMMON_RESUMED_SET_H_

#include "gradsync/v1/worker.pb.h"

namespace gradsync {

v1::ResumedSet NewResumedSet(const v1::Register& registration, const v1::Registered& registered);

// `verdict` is for `set`, and has answered one member's `operation`.
void AdvanceResumedSet(const v1::Operation& operation, const v1::SetVerdict& verdict,
                       v1::ResumedSet& set);

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_RESUMED_SET_H_
