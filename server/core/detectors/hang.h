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

// A *pause* is a period in which no rank sends an operation, enters a phase or takes a batch.
// Healthy jobs pause too, to evaluate or to save. So a pause counts as a hang only if it is far
// longer than the job's earlier pauses, and the ranks' stacks, which are sampled meanwhile, have
// stopped changing.
class HangDetector {
 public:
  // `stall_warning` is how long one rank may wait for another before a warning. `under_way` says
  // that start-up is over. By default a hang gives only a warning; the job is stopped if
  // `settings.hang_timeout_ms` is set and has passed. O(ranks).
  void Check(const Waits& waits, Duration stall_warning, bool under_way,
             const v1::Settings& settings, Roster& roster, Time now, EventOutcome& outcome);

 private:
  struct Pause {
    Time since;
    bool under_way = false;                 // Start-up was over when the pause began.
    Duration warned_at{};                   // The pause's length at its last warning.
    std::optional<Time> still_since;        // No sampled stack has changed since then.
    Time sampled;                           // When the last samples were asked for.
    std::vector<std::size_t> stack_hashes;  // By rank; zero until the rank's first sample.
    std::optional<Time> collecting_since;   // When the stacks for a finding were asked for.
  };

  // Once in each `interval`, compares the ranks' stacks with the previous samples and asks for new
  // samples.
  void SampleStacks(Duration interval, Roster& roster, Time now, EventOutcome& outcome);
  // Asks for the stacks that a finding will show. Returns whether they have all come, or have been
  // awaited for long enough.
  bool CollectStacks(Roster& roster, Time now, EventOutcome& outcome);
  v1::Finding Hang(v1::Severity severity, const Roster& roster, Time now) const;

  Pause pause_;
  Duration longest_pause_{};  // The longest pause that has ended, leaving out start-up.
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_HANG_H_
