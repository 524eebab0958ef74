// Finds ranks that are persistently slower than the others. Tells that apart from noise, from ranks
// that take turns to be slow, and from a job that has slowed down as a whole.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_STRAGGLER_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_STRAGGLER_H_

#include <cstdint>
#include <span>
#include <vector>

#include "gradsync/v1/operation.pb.h"
#include "server/core/base/finding_draft.h"
#include "server/core/state/rank.h"
#include "server/core/state/step_times.h"

namespace gradsync::server {

// Judges one group's members by their *work*: the time that each spends on a step, without its
// waits for others. In each step a member gets a score for how much slower it was than the rest. A
// member is blamed when its scores over a streak of steps are too high to be chance, and the lost
// time matters. A step costs O(members), and memory does not grow with the number of steps.
class StragglerDetector {
 public:
  // Adds a step. `times` and `ranks` are by member, and no entry of `times` is null.
  void Observe(std::span<const v1::PhaseTimes* const> times, std::span<const std::uint32_t> ranks,
               const Roster& roster, std::vector<FindingDraft>& findings);

 private:
  // The group's figures for one step, in microseconds.
  struct Step {
    double typical;  // The lower median of the members' work.
    double starved;  // The time without a CPU, summed over the members.
    ByPhase phases;  // Summed over the members.
  };

  // The run of steps over which a member has, on balance, been slower than the others.
  struct Streak {
    // Whether the excess is large enough for a warning, both as a ratio and in milliseconds.
    bool Matters() const;
    // Whether waiting for a CPU accounts for at least half of the excess.
    bool IsStarved() const { return starved_excess * 2 >= bounded_excess; }
    std::size_t SlowPhase() const;

    double lead = 0;     // The sum of the scores, less an allowance for each step.
    double score = 0;    // The sum of the scores.
    double squares = 0;  // The sum of their squares.
    std::uint64_t steps = 0;
    // Sums of microseconds over the streak: the typical member's work, and this member's excess
    // over the others. The last three are bounded in each step, so that no single step decides.
    double typical = 0;
    double excess = 0;
    double bounded_excess = 0;
    double starved_excess = 0;
    ByPhase phase_excess = {};
  };

  struct Member {
    Streak streak;
    bool blamed = false;
    // For a blamed member, how far its scores have stayed below the allowance.
    double recovery = 0;
    std::uint32_t slowest_in_window = 0;  // In how many steps of the window it was the slowest.
  };

  // A fixed number of steps, over which the group as a whole is judged.
  struct Window {
    std::vector<double> typical;  // Step::typical of each step.
    double imbalance = 0;         // The sum of the slowest member's excess over the typical.
    ByPhase phases = {};          // The sum of the members' mean times.
  };

  // Sums of microseconds over a stretch of steps, which show whether the DataLoaders limit the job.
  struct Loaders {
    std::uint64_t steps = 0;
    double quickest = 0;        // The time that the quickest loader needs.
    double slowest_member = 0;  // The work of the slowest member.
    double lag = 0;             // How long the first member to arrive waited for the last.
  };

  // Fills in `scores_` from `work_`.
  void Score();
  // Adds the step to the member's streak, or ends the streak.
  void Extend(std::size_t member, const v1::PhaseTimes& times, const Step& step);
  // Warns of the members whose streaks prove that they are slow.
  void Blame(std::span<const std::uint32_t> ranks, const Roster& roster,
             std::vector<FindingDraft>& findings);
  // Notes, once, that the job is bound by its input, if every member's DataLoader is too slow.
  void JudgeLoaders(std::span<const v1::PhaseTimes* const> times, const Roster& roster,
                    std::vector<FindingDraft>& findings);
  // Notes that the members take turns to be slow, or that the whole job has slowed down.
  void JudgeWindow(const Roster& roster, std::vector<FindingDraft>& findings);

  std::vector<Member> members_;
  bool started_ = false;
  Window window_;
  double best_typical_ = 0;  // The typical work in the quickest window so far.
  ByPhase best_phases_ = {};
  bool rotating_ = false;
  bool slowed_ = false;
  Loaders loaders_;
  bool input_bound_ = false;

  // The current step's values, by member. They are fields so that their memory is reused.
  std::vector<double> work_;
  std::vector<double> scores_;
  std::vector<double> scratch_;
  double middle_ = 0;  // The median of `work_`; geometric if the count is even.
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_STRAGGLER_H_
