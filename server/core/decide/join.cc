#include "server/core/decide/join.h"

#include <algorithm>

namespace gradsync::server {

std::uint32_t Divisor(std::uint32_t counted_members, Reports reports) {
  for (const v1::SetReport* report : reports) {
    if (report != nullptr && report->skipped() && report->leave_divisor()) --counted_members;
  }
  return std::max(counted_members, 1U);
}

std::uint32_t CountedMembers(Operations operations) {
  return std::ranges::count_if(operations, [](const v1::Operation* operation) {
    return !operation->follow().leave_divisor();
  });
}

std::optional<v1::Uneven> RefuseUneven(Operations operations,
                                       std::span<const std::uint32_t> ranks) {
  v1::Uneven uneven;
  bool refused = false;
  for (std::uint32_t member = 0; member < operations.size(); ++member) {
    if (!operations[member]->has_follow()) continue;
    uneven.add_joined_ranks(ranks[member]);
    refused |= operations[member]->follow().refuse_uneven();
  }
  if (!refused) return std::nullopt;
  std::sort(uneven.mutable_joined_ranks()->begin(), uneven.mutable_joined_ranks()->end());
  return uneven;
}

v1::AllJoined AllJoined(Operations operations) {
  const auto followed = [&](std::uint32_t member) {
    return operations[member]->follow().steps_followed();
  };
  v1::AllJoined joined;
  for (std::uint32_t member = 1; member < operations.size(); ++member) {
    if (followed(member) <= followed(joined.last_member())) joined.set_last_member(member);
  }
  return joined;
}

}  // namespace gradsync::server
