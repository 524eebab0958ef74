// What the coordinator knows about each rank of a job.
#ifndef GRADSYNC_SERVER_CORE_STATE_RANK_H_
#define GRADSYNC_SERVER_CORE_STATE_RANK_H_

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/protocol.h"
#include "gradsync/v1/worker.pb.h"
#include "server/core/base/clock_types.h"
#include "server/core/base/effects.h"

namespace gradsync::server {

class Group;

// A process that has been quiet for this long is no longer relied on, for example to print a
// finding. The warning about its silence comes later.
inline constexpr Duration kMissedHeartbeats = 3 * kHeartbeatInterval;

// A group that a rank belongs to, and the rank's member number in that group.
struct Membership {
  Group* group;
  std::uint32_t member;
};

// How a process ended, according to its launcher.
struct Exit {
  std::uint32_t code;
  std::uint32_t signal;

  bool clean() const { return code == 0 && signal == 0; }
};

// What a rank's latest heartbeat said that the rank is blocked on.
struct ReportedWait {
  v1::Wait wait;
  Membership membership;
  Time since;      // When the wait began, going by the rank's own clock.
  Time confirmed;  // When the heartbeat arrived, and so the wait had not yet ended.
};

struct Rank {
  // Whether the rank's stream was lost, with neither a goodbye nor a known exit to explain that.
  bool broken() const { return connected && !stream && !dropped && !goodbye && !exit; }
  // Whether the rank ended in an orderly way: it said goodbye, perhaps with an error, or exited
  // with code 0.
  bool left() const { return goodbye || (exit && exit->clean()); }
  // Whether the rank has left, and has reported every operation that it ever made.
  bool has_reported_all() const { return goodbye && attempt.number() == 0; }
  // Whether the rank's goodbye named an error.
  bool raised() const { return goodbye && !goodbye->empty(); }
  // Whether the process ended without having left().
  bool dead() const { return !left() && (exit || process_gone); }
  bool ended() const { return left() || dead(); }
  // Whether a rank that should be sending heartbeats has sent nothing for `duration`.
  bool QuietFor(Duration duration, Time now) const {
    return connected && !ended() && now - last_heard >= duration;
  }
  // Notes that a message has come from the rank.
  void NoteHeard(Time now) {
    if (now - last_heard >= kMissedHeartbeats) awake_since = now;
    last_heard = now;
    unreported_since.reset();
  }
  // Whether the rank has lately been taking part in votes that it does not report.
  bool IsCutOff(Duration lately, Time now) const {
    return unreported_since && !ended() && now - last_unreported < lately &&
           last_unreported - *unreported_since >= kHeartbeatInterval;
  }

  v1::Process process;
  bool connected = false;          // The rank has attached at least once.
  std::optional<StreamId> stream;  // Present while the rank is attached.
  bool dropped = false;            // The coordinator closed the stream because of silence.
  bool local = false;              // The coordinator can see the rank's pid.
  bool has_stacks = false;         // The rank answers requests for its stack.
  bool delays_messages = false;    // See `Hello`.
  bool owes_heartbeat = false;     // The rank has yet to answer a `Pong` with `prompt`.
  v1::Attempt attempt;
  std::string vote_address;
  std::set<std::uint32_t> address_askers;  // The ranks that wait for `vote_address`.
  Duration timeout{};                      // From the hello; the default for the rank's groups.

  bool supervised = false;           // A launcher has claimed the rank at least once.
  std::optional<StreamId> launcher;  // Present while that launcher is attached.
  v1::Attempt launcher_attempt;

  Time last_heard;
  // When the rank's last silence ended. No wait is taken to have begun earlier, so time in which
  // the rank was suspended does not count.
  Time awake_since;
  // The times of the first and the last operation since `last_heard` that the vote has answered,
  // though this rank has not reported them.
  std::optional<Time> unreported_since;
  Time last_unreported;
  v1::Phase phase = v1::PHASE_UNSPECIFIED;
  // The last `BackwardRecord` had time in forward. A rank without a wrapper may be unable to tell
  // when it is there, for example if the script has compiled its whole step.
  bool sees_forward = false;
  std::uint32_t buckets_launched = 0;
  std::uint64_t steps = 0;
  std::optional<std::uint32_t> slowest_peer;  // The next `Pong.slowest_rank`.
  Time last_action;                           // When the latest operation or peer transfer came.
  std::uint64_t activity = 0;                 // `Heartbeat.activity`, from the latest heartbeat.
  Time last_progress;  // The later of `last_action` and the last change of `activity`.
  std::optional<ReportedWait> wait;
  // The stack for detectors. They clear it when they ask for a new stack.
  std::optional<std::string> stack;
  bool in_data_loader = false;  // The rank was waiting for a DataLoader when it took `stack`.
  // The stack for operators. Kept apart from `stack`, so that neither side clears the other's.
  std::string latest_stack;
  bool owes_stack = false;         // An operator has asked for a stack, and none has come since.
  std::uint64_t queued_bytes = 0;  // The size of the rank's queued operations, in all groups.

  std::optional<std::string> transport_error;
  std::string failed_call;             // The framework's call that `transport_error` came from.
  std::optional<std::string> goodbye;  // The goodbye's error; empty after a normal finish.
  std::optional<Exit> exit;
  bool process_gone = false;  // A probe found that the pid no longer exists.

  // Every group that has this rank as a member, even if only other ranks have opened the group.
  std::vector<Membership> memberships;
  std::map<std::uint32_t, Membership> handles;  // The groups that this rank has opened.
};

// All ranks of a job, indexed by rank.
using Roster = std::vector<Rank>;

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_RANK_H_
