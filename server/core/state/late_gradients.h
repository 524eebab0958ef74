// Finds out whose late gradient was in a bucket view, which makes the vote refuse the step.
#ifndef GRADSYNC_SERVER_CORE_STATE_LATE_GRADIENTS_H_
#define GRADSYNC_SERVER_CORE_STATE_LATE_GRADIENTS_H_

#include <cstdint>
#include <map>
#include <string>

#include "gradsync/v1/model.pb.h"
#include "server/core/state/step_record.h"

namespace gradsync::server {

// The parameters that the step reduces: those that are used, and not sparse on every member that
// contributes them.
std::string ReducedBitmap(Reports reports);

// By member, a bitmap of parameters. Members with none are left out.
using LostGradients = std::map<std::uint32_t, std::string>;

// Finds the gradients that a member would have to send again, but cannot. With
// gradient_as_bucket_view, launching a bucket overwrites the only copy of the member's own
// gradients. Empty if the step can go ahead. `plan` is the plan that the members launched buckets
// under.
LostGradients FindLostGradients(const v1::Parameters& parameters, const v1::Plan& plan,
                                Reports reports);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_LATE_GRADIENTS_H_
