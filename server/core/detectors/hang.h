// Finds jobs in which every rank is alive, none waits for another, and yet none makes progress.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_HANG_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_HANG_H_

#include <cstddef>
#include <optional>
#include <vector>

#include "gradsync/v1/finding.pb.h"
#include "server/core/base/clock_types.h"
#include "server/core/state/event_outcome.h"
#include "server/core/state/rank.h"
#include "server/core/state/waits.h"

namespace gradsync::server {

// A *pause* is a time in which no rank gives an operation, enters a phase or takes a batch. Healthy
// jobs have pauses too, to evaluate or to save. So a pause is a hang only if it is far longer than
// the job's earlier ones, and the ranks' stacks, which are sampled meanwhile, have stopped moving.
class HangDetector {
 public:
  // `stall_warning` is how long one rank may wait for another. `under_way` says that start-up is
  // over. Stops the job only at `settings.hang_timeout_ms`. O(ranks).
  void Check(const Waits& waits, Duration stall_warning, bool under_way,
             const v1::Settings& settings, Roster& roster, Time now, EventOutcome& outcome);

 private:
  struct Pause {
    Time since;
    bool under_way = false;                 // When it began.
    Duration warned_at{};                   // Its length at the last warning.
    std::optional<Time> still_since;        // No sampled stack has changed since then.
    Time sampled;                           // When the last samples were asked for.
    std::vector<std::size_t> stack_hashes;  // By rank; zero until its first sample.
    std::optional<Time> collecting_since;   // When the stacks for a finding were asked for.
  };

  void SampleStacks(Duration interval, Roster& roster, Time now, EventOutcome& outcome);
  // Returns whether the stacks for a finding are in, or have been awaited for long enough.
  bool CollectStacks(Roster& roster, Time now, EventOutcome& outcome);
  v1::Finding Hang(v1::Severity severity, const Roster& roster, Time now) const;

  Pause pause_;
  Duration longest_pause_{};  // Of those that have ended, leaving out start-up.
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_HANG_H_
