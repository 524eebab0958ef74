// Decides which rank to blame when the processes of a job begin to end.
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

// How long the finding for a failure waits for a message that would explain the failure, such as a
// launcher's exit status.
inline constexpr Duration kCauseGrace = std::chrono::milliseconds(750);

// One failure sets off others: peers lose their connections and raise, and the launcher kills the
// rest. So this class tracks two things separately: whether the job must stop, and which rank
// showed trouble first.
//
// Update the roster before calling an On...() method, and call Check() afterwards.
class FirstCause {
 public:
  // The rank's stream ended, with or without a goodbye, or its launcher saw it exit.
  void OnDeparture(std::uint32_t rank, const Roster& roster, Time now);
  // A rank whose stream had broken has attached again.
  void OnReturn(std::uint32_t rank);
  // The rank's exit status is in the roster, and no more messages can come from its stream.
  void OnExit(std::uint32_t rank, const Roster& roster, Time now);
  // A probe found that the rank's pid no longer exists.
  void OnProcessGone(std::uint32_t rank, const Roster& roster, Time now);
  void OnTransportFailure(std::uint32_t rank, Time now);
  // Members of `group` wait for an operation that a member who has left the job never sent.
  void OnLeftMemberNeeded(const Group& group, Time now);

  // Returns the finding that stops the job, once the cause is known or has been awaited for long
  // enough. A death is not reported within `least_wait`, unless its exit status is known. O(1)
  // while nothing is wrong.
  std::optional<v1::Finding> Check(const Roster& roster, Duration least_wait, Time now) const;

 private:
  struct Departure {
    std::uint32_t rank;
    Time time;
  };

  // Notes that the job cannot go on, whoever turns out to be the cause.
  void MarkFailed(Time now);
  // Whether this rank's departure could be the cause of a failure at the time `failure`.
  bool IsSuspect(const Departure& departure, const Rank& rank, Time failure) const;
  // The first rank to have left that shares a group with the rank whose transport failed first.
  std::optional<std::uint32_t> FinishedPeer(const Roster& roster) const;

  std::vector<Departure> departures_;  // Each rank's first departure, the earliest first.
  std::set<std::uint32_t> departed_;   // The ranks in `departures_`.
  std::set<std::uint32_t> needed_;     // Ranks that certainly left too early.
  // Ranks whose process is gone but whose exit status is unknown, so they may have exited cleanly.
  std::set<std::uint32_t> vanished_;
  Time vanished_since_;
  std::optional<Time> failed_since_;
  std::optional<std::uint32_t> first_failed_transport_;
  std::optional<Time> last_raise_;  // When a rank last said goodbye with an error.
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_FIRST_CAUSE_H_
