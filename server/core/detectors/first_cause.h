// Decides which rank to blame when processes begin to end.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_FIRST_CAUSE_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_FIRST_CAUSE_H_

#include <chrono>
#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "gradsync/v1/finding.pb.h"
#include "server/core/base/clock_types.h"
#include "server/core/state/group.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// How long a failure waits for the news that would explain it, such as a launcher's exit status.
inline constexpr Duration kCauseGrace = std::chrono::milliseconds(750);

// One failure sets off others: peers lose their connections and raise, and the launcher kills the
// rest. So this keeps apart *that* the job must stop and *who* showed trouble first.
//
// Each On...() is called after the roster has been updated, and is followed by Check().
class FirstCause {
 public:
  // The rank's stream ended, with or without a goodbye, or its launcher saw it exit.
  void OnDeparture(std::uint32_t rank, const Roster& roster, Time now);
  // A rank whose stream had broken has attached again.
  void OnReturn(std::uint32_t rank);
  // The launcher's exit status is final: the rank's stream has nothing more to say.
  void OnExit(std::uint32_t rank, const Roster& roster, Time now);
  void OnProcessGone(std::uint32_t rank, const Roster& roster, Time now);
  void OnTransportFailure(std::uint32_t rank, Time now);
  // Members of `group` wait for an operation that one who has left never gave.
  void OnLeftMemberNeeded(const Group& group, Time now);

  // Returns the finding that stops the job, once it is certain. O(1) while nothing is wrong.
  std::optional<v1::Finding> Check(const Roster& roster, Time now) const;

 private:
  struct Departure {
    std::uint32_t rank;
    Time time;
  };

  void MarkFailed(Time now);
  bool IsSuspect(const Departure& departure, const Rank& rank, Time failure) const;
  // A rank that finished while one that shares a group with it was still moving tensors.
  std::optional<std::uint32_t> FinishedPeer(const Roster& roster) const;

  std::vector<Departure> departures_;  // Each rank's first, in order.
  std::set<std::uint32_t> departed_;
  std::set<std::uint32_t> needed_;    // Ranks that left too early for certain.
  std::set<std::uint32_t> vanished_;  // Processes that are gone, and may yet have exited cleanly.
  Time vanished_since_;
  std::optional<Time> failed_since_;
  std::optional<std::uint32_t> first_failed_transport_;
  std::optional<Time> last_raise_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_FIRST_CAUSE_H_
