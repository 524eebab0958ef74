// The findings that a rank words by itself, for when the coordinator does not explain a stop. They
// say less than the coordinator's, because a rank sees only its own operation and its neighbours.
#ifndef GRADSYNC_CLIENT_CONTROL_LOCAL_FINDINGS_H_
#define GRADSYNC_CLIENT_CONTROL_LOCAL_FINDINGS_H_

#include <chrono>
#include <cstdint>
#include <string>

#include "gradsync/v1/vote.pb.h"
#include "gradsync/v1/worker.pb.h"

namespace gradsync::internal {

// In all of these, `rank` is the caller's, and `activity` is what that rank is at, such as "a
// barrier".

std::string DescribeActivity(const v1::Operation& operation);

// `refusal.members` are ranks.
v1::Finding RefusalFinding(const v1::Refusal& refusal, std::uint32_t rank,
                           const std::string& activity);

v1::Finding TimeoutFinding(std::chrono::milliseconds waited, std::uint32_t rank,
                           const std::string& activity);

// `request` has a `NonFiniteUpdate` or an `UnreducedUpdate`.
v1::Finding UpdateFinding(const v1::AttachRequest& request, std::uint32_t rank);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_CONTROL_LOCAL_FINDINGS_H_
