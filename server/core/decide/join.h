// The rules for members that give no gradients in a step: those that have run out of data inside
// join() and follow the step, and those that skip it.
#ifndef GRADSYNC_SERVER_CORE_DECIDE_JOIN_H_
#define GRADSYNC_SERVER_CORE_DECIDE_JOIN_H_

#include <cstdint>
#include <optional>
#include <span>

#include "gradsync/v1/operation.pb.h"
#include "server/core/decide/step_record.h"

namespace gradsync::server {

// The number that the sum of a parameter set's gradients is divided by: the size of the group, less
// the members that follow or skip and asked not to be counted. At least 1.
//
// `counted_members` is the result of CountedMembers(), which all parameter sets of a step share.
std::uint32_t Divisor(std::uint32_t counted_members, Reports reports);

// The size of the group, less the members that follow and asked not to be counted.
std::uint32_t CountedMembers(Operations operations);

// The answer that cancels a step, if a member that follows asked for that. Lists the ranks that
// follow, but not yet the parameter sets. `ranks` is by member.
std::optional<v1::Uneven> RefuseUneven(Operations operations, std::span<const std::uint32_t> ranks);

// The answer for a group in which every member follows. Names the member that ran out of data last.
v1::AllJoined AllJoined(Operations operations);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DECIDE_JOIN_H_
