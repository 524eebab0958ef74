#include "server/core/job/sequence.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "common/protocol.h"
#include "server/core/decide/join.h"
#include "server/core/decide/late_gradients.h"
#include "server/core/decide/matching.h"
#include "server/core/decide/step_times.h"
#include "server/core/detectors/late_gradient.h"
#include "server/core/detectors/model_mismatch.h"
#include "server/core/detectors/operation_mismatch.h"
#include "server/core/detectors/protocol_error.h"

namespace gradsync::server {
namespace {

// What the members reported about one parameter set in a step.
struct ReportsOfSet {
  ParameterSet* set = nullptr;
  std::vector<const v1::SetReport*> reports;  // By member; null if the member sent none.
  std::uint32_t count = 0;                    // How many of `reports` are present.
};

void Reply(Group& group, std::uint32_t member, const std::shared_ptr<const v1::Answer>& answer,
           EventOutcome& outcome) {
  outcome.answers.push_back(
      {group.ranks()[member], group.head(member)->operation.request(), answer});
  group.Pop(member);
}

// Completes the group's next operation: removes every head, and answers the members that await
// that.
void ReplyToAll(Group& group, v1::Answer answer, Time now, EventOutcome& outcome) {
  group.answer_log().Settle();
  answer.set_settled(group.answer_log().settled());
  const auto shared = std::make_shared<const v1::Answer>(answer);
  bool any_answered = false;
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    const bool answered = group.head(member)->needs_answer();
    any_answered |= answered;
    answered ? Reply(group, member, shared, outcome) : group.Pop(member);
  }
  group.pace().OnCompletion(answer.has_verdict(), now);
  group.answer_log().Append(any_answered ? std::optional(std::move(answer)) : std::nullopt);
  group.FinishAwaits(outcome.marks);
}

// Sorts the reports in the members' heads by the id of their parameter set.
std::map<std::uint32_t, ReportsOfSet> CollectReports(const Group& group) {
  std::map<std::uint32_t, ReportsOfSet> by_set;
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

// The operation at the head of each member's queue. Every member must have arrived.
std::vector<const v1::Operation*> HeadsOf(const Group& group) {
  std::vector<const v1::Operation*> heads;
  heads.reserve(group.size());
  for (std::uint32_t member = 0; member < group.size(); ++member)
    heads.push_back(&group.head(member)->operation);
  return heads;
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

// Counts a step for each rank that ran a backward. Returns the highest count among those ranks,
// minus one, as the step's number.
std::uint64_t CountStep(const Group& group, Operations heads, Roster& roster) {
  std::uint64_t most = 1;
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    Rank& rank = roster[group.ranks()[member]];
    if (heads[member]->has_step()) ++rank.steps;
    most = std::max(most, rank.steps);
  }
  return most - 1;
}

// Decides a step, shows its records to the detectors, and answers it. Requires that each member has
// finished a backward or run out of data, and that at least one finished a backward.
void CompleteStep(Group& group, Roster& roster, Detectors& detectors, Time now,
                  EventOutcome& outcome) {
  const std::map<std::uint32_t, ReportsOfSet> by_set = CollectReports(group);
  const std::uint32_t stepping = group.size() - group.following();
  for (const auto& [id, reported] : by_set) {
    if (reported.count == stepping) continue;
    outcome.stop = OperationMismatch(group, roster, now);
    return;
  }
  const std::vector<const v1::Operation*> heads = HeadsOf(group);
  v1::Answer answer;
  const v1::Step& first = (*std::ranges::find_if(heads, &v1::Operation::has_step))->step();
  *answer.mutable_launch_order() = first.launch_order();
  if (std::ranges::any_of(heads, [&](const v1::Operation* head) {
        return head->has_step() &&
               !std::ranges::equal(head->step().launch_order(), first.launch_order());
      })) {
    outcome.stop = LaunchOrderMismatch(group, roster);
    return;
  }
  if (std::optional<v1::Uneven> uneven =
          group.following() > 0 ? RefuseUneven(heads, group.ranks()) : std::nullopt) {
    *answer.mutable_uneven() = *std::move(uneven);
    for (const auto& [id, reported] : by_set) answer.mutable_uneven()->add_sets(id);
    ReplyToAll(group, std::move(answer), now, outcome);
    return;
  }
  for (const auto& [id, reported] : by_set) {
    outcome.stop = FindObstacle(reported, group, roster);
    if (outcome.stop) return;
  }

  const std::uint64_t step_number = CountStep(group, heads, roster);
  const std::uint32_t counted_members =
      group.following() > 0 ? CountedMembers(heads) : group.size();
  v1::Verdict& verdict = *answer.mutable_verdict();
  for (const auto& [id, reported] : by_set) {
    SetStepRecord record =
        reported.set->Decide(reported.reports, Divisor(counted_members, reported.reports));
    detectors.OnSetStep(group, *reported.set, record, outcome);
    *verdict.add_sets() = std::move(record.verdict);
  }
  const StepTimesRecord times = CollectTimes(heads);
  verdict.set_wait_us(group.wait_estimator().Observe(times));
  group.timeline().Add(step_number, times.by_member, verdict.wait_us(), now);
  detectors.OnStepTimes(group, times, outcome);
  ReplyToAll(group, std::move(answer), now, outcome);
}

// Completes one operation. Requires that every member has a head, and that the heads match.
void Complete(Group& group, Roster& roster, Detectors& detectors, Time now, EventOutcome& outcome) {
  const v1::Operation& first = group.head(0)->operation;
  v1::Answer answer;
  if (first.has_framework_collective()) {
    detectors.OnFrameworkCollective(group, outcome);
    answer.mutable_matched();
  } else if (first.has_register_set()) {
    *answer.mutable_registered() = group.AddSet(*group.head(0)->registration).Registered();
  } else if (first.has_collective()) {
    v1::Matched& matched = *answer.mutable_matched();
    const bool gather = first.collective().kind() == v1::COLLECTIVE_KIND_GATHER;
    for (std::uint32_t member = 0; gather && member < group.size(); ++member) {
      *matched.add_shapes() = group.head(member)->operation.collective().shape();
    }
  } else if (first.has_exchange()) {
    for (std::uint32_t member = 0; member < group.size(); ++member) {
      answer.mutable_exchanged()->add_values(group.head(member)->operation.exchange().value());
    }
    constexpr std::size_t kEnvelopeBytes = 32;
    if (answer.ByteSizeLong() + kEnvelopeBytes > kMaxMessageBytes) {
      outcome.stop = OversizedExchange(answer.ByteSizeLong());
      return;
    }
  } else if (group.following() == group.size()) {
    *answer.mutable_all_joined() = AllJoined(HeadsOf(group));
  } else {
    CompleteStep(group, roster, detectors, now, outcome);
    return;
  }
  ReplyToAll(group, std::move(answer), now, outcome);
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

void Advance(Group& group, Roster& roster, Detectors& detectors, Time now, EventOutcome& outcome) {
  while (!outcome.stop) {
    group.CompareHeads(now);
    const bool all_arrived = group.arrived() == group.size();
    if (const std::optional<Time> since = group.conflict_since()) {
      if (all_arrived || now - *since >= kMismatchGrace) {
        outcome.stop = ExplainConflict(group, roster, now);
      }
      return;
    }
    if (!all_arrived) {
      const std::uint32_t gone = group.departed_without_head();
      const std::uint32_t still_waiting = group.arrived() - (group.departed() - gone);
      if (gone > 0 && still_waiting > 0) outcome.group_missing_member = &group;
      return;
    }
    Complete(group, roster, detectors, now, outcome);
  }
}

}  // namespace gradsync::server
