// The limits on what a coordinator accepts. docs/operations.md and docs/settings.md list them.
#ifndef GRADSYNC_SERVER_CORE_BASE_LIMITS_H_
#define GRADSYNC_SERVER_CORE_BASE_LIMITS_H_

#include <chrono>
#include <cstddef>
#include <cstdint>

#include "common/protocol.h"

namespace gradsync::server {

inline constexpr std::uint32_t kMaxWorldSize = 1U << 17U;
// Longer errors, stacks and other text for people are cut to this length, not refused.
inline constexpr std::size_t kMaxTextBytes = 4096;
inline constexpr std::size_t kMaxSetsPerGroup = 4096;
// How many groups one rank may have open.
inline constexpr std::size_t kMaxHandlesPerRank = 1U << 16U;
// The limit on the sum of the sizes of one job's groups.
inline constexpr std::size_t kMaxMembershipsPerJob = 1U << 22U;
// The limit on the total size of one rank's operations that still wait for other members.
inline constexpr std::uint64_t kMaxQueuedBytes = 512U << 20U;
// A new stream is closed if its hello has not come within this time.
inline constexpr std::chrono::seconds kHelloDeadline{20};

// The limits that an operator sets with the daemon's flags.
struct Limits {
  // The most jobs that may have streams attached at once.
  std::uint32_t jobs = 1024;
  // The limit on the sum of those jobs' world sizes.
  std::uint32_t ranks = 2 * kMaxWorldSize;
  // The most connections, and the most streams, that may be waiting to say hello.
  std::uint32_t unregistered = 8192;
  // Refuses a job that has neither a launch id nor a secret, since anyone could join it by name.
  bool needs_secret = false;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_BASE_LIMITS_H_
