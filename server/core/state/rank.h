// What the coordinator knows about each process of a job.
#ifndef GRADSYNC_SERVER_CORE_STATE_RANK_H_
#define GRADSYNC_SERVER_CORE_STATE_RANK_H_

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/protocol.h"
#include "gradsync/v1/worker.pb.h"
#include "server/core/base/clock_types.h"
#include "server/core/base/effects.h"

namespace gradsync::server {

class Group;

// A process that has been quiet for this long is not counted on, though not yet reported.
inline constexpr Duration kMissedHeartbeats = 3 * kHeartbeatInterval;

// A rank's place in a group.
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

// What a rank's latest heartbeat said it is blocked on.
struct ReportedWait {
  v1::Wait wait;
  Membership membership;
  Time since;
  Time confirmed;  // It had not ended by then.
};

struct Rank {
  // Whether its stream ended from its side, with neither a goodbye nor a known exit.
  bool broken() const { return connected && !stream && !dropped && !goodbye && !exit; }
  // Whether it chose to end, so that it will give no further operation.
  bool left() const { return goodbye || (exit && exit->clean()); }
  bool raised() const { return goodbye && !goodbye->empty(); }
  bool dead() const { return !left() && (exit || process_gone); }
  bool ended() const { return left() || dead(); }
  // Whether a rank that should be sending heartbeats has sent nothing for `duration`.
  bool QuietFor(Duration duration, Time now) const {
    return connected && !ended() && now - last_heard >= duration;
  }
  // Notes a message from the rank.
  void NoteHeard(Time now) {
    if (now - last_heard >= kMissedHeartbeats) awake_since = now;
    last_heard = now;
  }

  v1::Process process;
  bool connected = false;          // It has been welcomed, whatever happened since.
  std::optional<StreamId> stream;  // While attached.
  bool dropped = false;            // The coordinator closed its stream for silence.
  bool local = false;              // The coordinator can see its pid.
  bool has_stacks = false;
  v1::Attempt attempt;
  Duration timeout{};

  bool supervised = false;           // A launcher has claimed it, whatever happened since.
  std::optional<StreamId> launcher;  // While that launcher is attached.
  v1::Attempt launcher_attempt;

  Time last_heard;
  Time awake_since;  // When its last silence ended. Its waits count from then at the earliest.
  v1::Phase phase = v1::PHASE_UNSPECIFIED;
  std::uint32_t buckets_launched = 0;
  std::uint64_t steps = 0;
  Time last_action;            // Its latest operation or peer transfer.
  std::uint64_t activity = 0;  // From its latest heartbeat.
  Time last_progress;          // Its latest action, or change of `activity`.
  std::uint64_t last_request = 0;
  std::optional<ReportedWait> wait;
  std::optional<std::string> stack;  // Since it was last asked for one.
  bool in_data_loader = false;       // When it took `stack`.
  // What an operator was given, which the stall detector neither waits for nor clears.
  std::string latest_stack;
  bool owes_stack = false;
  std::uint64_t queued_bytes = 0;

  std::optional<std::string> transport_error;
  std::string failed_call;             // The framework's call that `transport_error` came from.
  std::optional<std::string> goodbye;  // Its error; empty if it finished normally.
  std::optional<Exit> exit;
  bool process_gone = false;

  std::vector<Membership> memberships;  // In every group that anyone has opened with it.
  std::map<std::uint32_t, Membership> handles;
};

// A job's ranks, by rank.
using Roster = std::vector<Rank>;

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_RANK_H_
