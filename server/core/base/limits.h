// What a coordinator accepts. docs/operations.md lists these.
#ifndef GRADSYNC_SERVER_CORE_BASE_LIMITS_H_
#define GRADSYNC_SERVER_CORE_BASE_LIMITS_H_

#include <chrono>
#include <cstddef>
#include <cstdint>

#include "common/protocol.h"

namespace gradsync::server {

inline constexpr std::uint32_t kMaxWorldSize = 1U << 17U;
// Errors, stacks and other text for people are cut to this, not refused.
inline constexpr std::size_t kMaxTextBytes = 4096;
inline constexpr std::size_t kMaxSetsPerGroup = 4096;
inline constexpr std::size_t kMaxHandlesPerRank = 1U << 16U;
// The sizes of one job's groups, added up.
inline constexpr std::size_t kMaxMembershipsPerJob = 1U << 22U;
// Of one rank's operations that the other members have not reached.
inline constexpr std::uint64_t kMaxQueuedBytes = 512U << 20U;
inline constexpr std::chrono::seconds kHelloDeadline{20};

// Those that an operator chooses.
struct Limits {
  std::uint32_t jobs = 1024;                // Live ones.
  std::uint32_t ranks = 2 * kMaxWorldSize;  // Of all live jobs.
  std::uint32_t unregistered = 8192;        // Connections, and streams, that are yet to say hello.
  bool needs_secret = false;                // A job must be known by more than its name.
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_BASE_LIMITS_H_
