// What a coordinator has counted since it started, for its metrics.
#ifndef GRADSYNC_SERVER_SERVICE_COUNTERS_H_
#define GRADSYNC_SERVER_SERVICE_COUNTERS_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "gradsync/v1/finding.pb.h"

namespace gradsync::server {

enum class Refusal : std::uint8_t { kToken, kMalformed, kConflict, kLimit, kUnregistered, kUnread };
inline constexpr auto kRefusalNames =
    std::to_array({"token", "malformed", "conflict", "limit", "unregistered", "unread"});

// Thread-safe.
struct Counters {
  using Counter = std::atomic<std::uint64_t>;

  // Returns the new count.
  std::uint64_t Count(Refusal refusal) { return ++refusals[static_cast<std::size_t>(refusal)]; }
  void Count(const v1::Finding& finding) {
    // A returning rank may bring a stop of a kind that is unknown here.
    if (v1::FindingKind_IsValid(finding.kind())) ++findings[finding.kind()][finding.severity()];
  }

  std::array<Counter, kRefusalNames.size()> refusals = {};
  std::array<std::array<Counter, v1::Severity_ARRAYSIZE>, v1::FindingKind_ARRAYSIZE> findings = {};
  Counter pauses = 0;  // Of streams that sent too much.
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_SERVICE_COUNTERS_H_
