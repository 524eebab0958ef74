#include "server/core/job/sequence.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <vector>

#include "server/core/detectors/late_gradient.h"
#include "server/core/detectors/model_mismatch.h"
#include "server/core/detectors/operation_mismatch.h"
#include "server/core/state/late_gradients.h"
#include "server/core/state/matching.h"
#include "server/core/state/step_times.h"

namespace gradsync::server {
namespace {

// What the members reported about one parameter set in a step.
struct ReportsOfSet {
  ParameterSet* set = nullptr;
  std::vector<const v1::SetReport*> reports;  // By member; null if the member sent none.
  std::uint32_t count = 0;                    // How many of `reports` are present.
};

using ReportsBySet = std::map<std::uint32_t, ReportsOfSet>;

// The heads of a group's queues, of which there is at least one.
struct Heads {
  explicit Heads(const Group& group) : operations(group.size()) {
    for (std::uint32_t member = 0; member < group.size(); ++member) {
      const PendingOperation* head = group.head(member);
      if (head == nullptr) continue;
      operations[member] = &head->operation;
      latest = std::max(latest, head->since);
      are_in_step &= first == nullptr || first->operation.steps() == head->operation.steps();
      if (first == nullptr || (first->operation.has_follow() && head->operation.has_step())) {
        first = head;
      }
    }
  }

  std::vector<const v1::Operation*> operations;
  const PendingOperation* first = nullptr;  // A follow only if no member takes a step.
  Time latest;
  bool are_in_step = true;  // All have taken equally many steps.
};

// Sorts the reports in the members' heads by the id of their parameter set.
ReportsBySet CollectReports(const Group& group) {
  ReportsBySet by_set;
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    const PendingOperation* head = group.head(member);
    for (std::size_t i = 0; head != nullptr && i < head->sets.size(); ++i) {
      const v1::SetReport& report = head->operation.step().reports(static_cast<int>(i));
      ReportsOfSet& reported = by_set[report.set()];
      reported.set = head->sets[i].get();
      reported.reports.resize(group.size());
      reported.reports[member] = &report;
      ++reported.count;
    }
  }
  return by_set;
}

// The finding that stops the job, if the members' backwards reached different models or sent them
// in different orders.
std::optional<v1::Finding> FindStepMismatch(const Sequence& sequence, const Heads& heads,
                                            const ReportsBySet& by_set) {
  const Group& group = sequence.group;
  for (const auto& [id, reported] : by_set) {
    if (reported.count != group.size() - group.following()) {
      return OperationMismatch(group, sequence.roster, sequence.now);
    }
  }
  const auto& order = heads.first->operation.step().launch_order();
  if (std::ranges::any_of(heads.operations, [&](const v1::Operation* head) {
        return head->has_step() && !std::ranges::equal(head->step().launch_order(), order);
      })) {
    return LaunchOrderMismatch(group, sequence.roster);
  }
  return std::nullopt;
}

// The finding that stops the job, if no verdict can be given for this parameter set.
std::optional<v1::Finding> FindObstacle(const ReportsOfSet& reported, const Group& group,
                                        const Roster& roster) {
  const ParameterSet& set = *reported.set;
  if (!DeclarationsAgree({&set.parameters(), &set.buffers()}, reported.reports)) {
    return RedeclarationMismatch(set, reported.reports, group, roster);
  }
  const LostGradients lost = FindLostGradients(set.parameters(), set.plan(), reported.reports);
  if (lost.empty()) return std::nullopt;
  return LateGradientStop(lost, set, reported.reports, group, roster);
}

// Counts a step for each rank that ran a backward, which a rank with no report is taken to have
// done. Returns the highest count among the group's ranks, minus one, as the step's number.
std::uint64_t CountStep(const Group& group, Operations heads, Roster& roster) {
  std::uint64_t most = 1;
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    Rank& rank = roster[group.ranks()[member]];
    if (heads[member] != nullptr) rank.steps = std::max(rank.steps, heads[member]->steps());
    if (heads[member] == nullptr || heads[member]->has_step()) ++rank.steps;
    most = std::max(most, rank.steps);
  }
  return most - 1;
}

// Records a step, and shows it to the detectors if no report is missing. Returns whether it counts
// as a step, which one that was refused for uneven inputs does not.
bool CompleteStep(const Sequence& sequence, const Heads& heads) {
  Group& group = sequence.group;
  EventOutcome& outcome = sequence.outcome;
  const bool is_whole = group.arrived() == group.size();
  const ReportsBySet by_set = CollectReports(group);
  if (is_whole) outcome.stop = FindStepMismatch(sequence, heads, by_set);
  if (outcome.stop || (group.following() > 0 &&
                       std::ranges::any_of(heads.operations, [](const v1::Operation* head) {
                         return head != nullptr && head->follow().refuse_uneven();
                       }))) {
    return false;
  }
  for (const auto& [id, reported] : by_set) {
    if (is_whole) outcome.stop = FindObstacle(reported, group, sequence.roster);
    if (outcome.stop) return false;
  }

  const std::uint64_t step = CountStep(group, heads.operations, sequence.roster);
  for (const auto& [id, reported] : by_set) {
    const SetStepRecord record = reported.set->AddStep(reported.reports, group.following() > 0);
    if (is_whole) sequence.detectors.OnSetStep(group, *reported.set, record, outcome);
  }
  const StepTimesRecord times = CollectTimes(heads.operations);
  group.timeline().Add(step, times.by_member, group.wait_estimator().Observe(times), heads.latest);
  sequence.detectors.OnStepTimes(group, times, outcome);
  if (!is_whole) sequence.gaps.Add(step, step + 1);
  return true;
}

// A member that has not reported an operation which the vote has answered must have taken part. If
// it has been keeping in step with the others, it has taken as many steps as they.
void NoteUnreported(const Sequence& sequence, const Heads& heads) {
  for (std::uint32_t member = 0; member < sequence.group.size(); ++member) {
    Rank& rank = sequence.roster[sequence.group.ranks()[member]];
    if (heads.operations[member] != nullptr) continue;
    if (sequence.group.is_in_step() && heads.are_in_step) {
      rank.steps = std::max(rank.steps, heads.first->operation.steps());
    }
    if (rank.ended()) continue;
    if (!rank.unreported_since) rank.unreported_since = heads.latest;
    rank.last_unreported = heads.latest;
    if (rank.IsCutOff(Duration::max(), sequence.now)) {
      sequence.detectors.first_cause().OnReturn(rank.process.rank());
    }
  }
}

// Completes the heads, which must match, unless the vote must have refused them.
void Complete(const Sequence& sequence) {
  Group& group = sequence.group;
  const Heads heads(group);
  if (heads.first == nullptr) return;
  const v1::Operation& first = heads.first->operation;
  const bool is_whole = group.arrived() == group.size();
  is_whole ? group.set_in_step(heads.are_in_step) : NoteUnreported(sequence, heads);
  if (first.has_framework_collective() && is_whole) {
    sequence.detectors.OnFrameworkCollective(group, sequence.outcome);
  }
  if (first.has_register_set()) group.AddSet(*heads.first->registration);
  const bool is_step = first.has_step() && CompleteStep(sequence, heads);
  if (sequence.outcome.stop) return;
  group.pace().OnCompletion(is_step, heads.latest);
  sequence.release(group.CompleteUpTo(group.completed() + 1));
}

// Whether a member that has no head might still report that operation.
bool ExpectsReport(const Sequence& sequence) {
  const Group& group = sequence.group;
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    if (group.head(member) != nullptr) continue;
    const Rank& rank = sequence.roster[group.ranks()[member]];
    // A rank that has reconnected does not mention the groups that it closed while it was away.
    const bool has_closed = rank.attempt.number() > 0 && !group.is_open_on(member);
    if (rank.stream && !rank.ended() && !has_closed &&
        !rank.QuietFor(kMissedHeartbeats, sequence.now)) {
      return true;
    }
  }
  return false;
}

// Whether members are at an operation that another member left without reporting. Unless that
// member reported all that it did, it may have made the operation nonetheless.
bool SeemsToMissMember(const Group& group) {
  const std::uint32_t gone = group.departed_without_head();
  return gone > 0 && group.arrived() > group.departed() - gone && !group.is_behind();
}

// Whether a member has been heard from well after `since`, and has still had no answer to its head.
bool IsStillUnanswered(const Group& group, const Roster& roster, Time since) {
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    const PendingOperation* head = group.head(member);
    if (head != nullptr &&
        roster[group.ranks()[member]].last_heard - std::max(since, head->since) >=
            kHeartbeatInterval) {
      return true;
    }
  }
  return false;
}

// The finding for heads that do not match. If all are registrations, the models differ.
v1::Finding ExplainConflict(const Group& group, const Roster& roster, Time now) {
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    const PendingOperation* head = group.head(member);
    if (head != nullptr && !head->operation.has_register_set()) {
      return OperationMismatch(group, roster, now);
    }
  }
  return RegistrationMismatch(group, roster);
}

}  // namespace

void Sequence::Advance() {
  while (!outcome.stop && !outcome.malformed) {
    outcome.malformed = group.CompareHeads(now);
    const bool all_arrived = group.arrived() == group.size();
    if (const std::optional<Time> since = group.conflict_since()) {
      if (group.arrived() > 1 && (all_arrived || now - *since >= kMismatchGrace)) {
        outcome.stop = ExplainConflict(group, roster, now);
      }
      return;
    }
    if (!all_arrived) {
      if (SeemsToMissMember(group) && (group.is_refused() || !group.last_unreported_departure())) {
        outcome.group_missing_member = &group;
      }
      return;
    }
    Complete(*this);
  }
}

void Sequence::CatchUp() {
  for (Advance(); !outcome.stop && !outcome.malformed && !group.conflict_since() &&
                  group.is_behind() && group.arrived() > 0 && !ExpectsReport(*this);
       Advance()) {
    Complete(*this);
  }
  const std::optional<Time> departure = group.last_unreported_departure();
  if (departure && SeemsToMissMember(group) && IsStillUnanswered(group, roster, *departure)) {
    outcome.group_missing_member = &group;
  }
}

}  // namespace gradsync::server
