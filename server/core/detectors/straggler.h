// Tells a persistently slow rank from noise, from rotating imbalance, and from a slower job.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_STRAGGLER_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_STRAGGLER_H_

#include <cstdint>
#include <span>
#include <vector>

#include "gradsync/v1/operation.pb.h"
#include "server/core/base/finding_draft.h"
#include "server/core/decide/step_times.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// Judges one group's members by the time that each works in a step. docs/findings.md gives the
// method. A step costs O(members), and memory does not grow with the steps.
class StragglerDetector {
 public:
  // `times` and `ranks` are by member. Returns how long the average member waited for the slowest,
  // in microseconds.
  void Observe(std::span<const v1::PhaseTimes* const> times, std::span<const std::uint32_t> ranks,
               const Roster& roster, std::vector<FindingDraft>& findings);

 private:
  // One step, in microseconds.
  struct Step {
    double typical;  // The lower median of the members' work.
    double starved;  // This and `phases` are sums over the members.
    ByPhase phases;
  };

  // The run of steps over which a member has, on balance, been slower than the others.
  struct Streak {
    // Whether the excess is worth a warning, however certain it is.
    bool Matters() const;
    bool IsStarved() const { return starved_excess * 2 >= bounded_excess; }
    std::size_t SlowPhase() const;

    double lead = 0;  // The sum of its scores, less an allowance for each step.
    double score = 0;
    double squares = 0;
    std::uint64_t steps = 0;
    // Sums of microseconds. An excess is bounded in each step, so that no single one decides.
    double typical = 0;
    double excess = 0;
    double bounded_excess = 0;
    double starved_excess = 0;
    ByPhase phase_excess = {};
  };

  struct Member {
    Streak streak;
    bool blamed = false;
    double recovery = 0;
    std::uint32_t slowest_in_window = 0;
  };

  // A stretch of steps, over which the group as a whole is judged.
  struct Window {
    std::vector<double> typical;
    double imbalance = 0;
    ByPhase phases = {};
  };

  // Sums of microseconds over a stretch of steps, by which the members' loaders are judged.
  struct Loaders {
    std::uint64_t steps = 0;
    double quickest = 0;        // The time that the quickest loader needs.
    double slowest_member = 0;  // The work of the slowest member.
    double lag = 0;             // How long the first member to arrive waited for the last.
  };

  void Score();
  void Extend(std::size_t member, const v1::PhaseTimes& times, const Step& step);
  void Blame(std::span<const std::uint32_t> ranks, const Roster& roster,
             std::vector<FindingDraft>& findings);
  void JudgeLoaders(std::span<const v1::PhaseTimes* const> times, const Roster& roster,
                    std::vector<FindingDraft>& findings);
  void JudgeWindow(const Roster& roster, std::vector<FindingDraft>& findings);

  std::vector<Member> members_;
  bool started_ = false;
  Window window_;
  double best_typical_ = 0;
  ByPhase best_phases_ = {};
  bool rotating_ = false;
  bool slowed_ = false;
  Loaders loaders_;
  bool input_bound_ = false;

  // Of the current step, by member.
  std::vector<double> work_;
  std::vector<double> scores_;
  std::vector<double> scratch_;
  double middle_ = 0;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_STRAGGLER_H_
