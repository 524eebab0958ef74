// The counts of events since a coordinator started, which /metrics reports.
#ifndef GRADSYNC_SERVER_SERVICE_COUNTERS_H_
#define GRADSYNC_SERVER_SERVICE_COUNTERS_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "gradsync/v1/finding.pb.h"

namespace gradsync::server {

// Why a call, stream or connection was turned away:
//   kToken         Its token was missing or wrong.
//   kMalformed     It sent an invalid message.
//   kConflict      It claimed something that was taken, such as a job's name.
//   kLimit         It would have exceeded a limit.
//   kUnregistered  It did not authenticate in time, or had to make room for newer connections.
//   kUnread        It did not read what was sent to it.
enum class Refusal : std::uint8_t { kToken, kMalformed, kConflict, kLimit, kUnregistered, kUnread };
// The metric's label for each Refusal, in the same order.
inline constexpr auto kRefusalNames =
    std::to_array({"token", "malformed", "conflict", "limit", "unregistered", "unread"});

// Thread-safe.
struct Counters {
  using Counter = std::atomic<std::uint64_t>;

  // Returns the new count.
  std::uint64_t Count(Refusal refusal) { return ++refusals[static_cast<std::size_t>(refusal)]; }
  void Count(const v1::Finding& finding) {
    // A reconnecting rank can bring the finding that stopped its job, and this release may not know
    // that finding's kind.
    if (v1::FindingKind_IsValid(finding.kind())) ++findings[finding.kind()][finding.severity()];
  }

  std::array<Counter, kRefusalNames.size()> refusals = {};
  std::array<std::array<Counter, v1::Severity_ARRAYSIZE>, v1::FindingKind_ARRAYSIZE> findings = {};
  Counter pauses = 0;  // How often RateLimiter has paused a stream.
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_SERVICE_COUNTERS_H_
