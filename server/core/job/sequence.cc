#include "server/core/job/sequence.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <memory>
#include <vector>

#include "common/protocol.h"
#include "server/core/detectors/collective_arguments.h"
#include "server/core/detectors/late_gradient.h"
#include "server/core/detectors/missing_gradients.h"
#include "server/core/detectors/model_mismatch.h"
#include "server/core/detectors/operation_mismatch.h"
#include "server/core/detectors/protocol_error.h"

namespace gradsync::server {
namespace {

// What the stepping members say about one set.
struct ReportsOfSet {
  ParameterSet* set = nullptr;
  std::vector<const v1::SetReport*> reports;  // By member; null for one that does not list it.
  std::uint32_t count = 0;
};

void Reply(Group& group, std::uint32_t member, const std::shared_ptr<const v1::Answer>& answer,
           EventOutcome& outcome) {
  outcome.answers.push_back(
      {group.ranks()[member], group.head(member)->operation.request(), answer});
  group.Pop(member);
}

// Completes a place.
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
}

// By set id.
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

v1::SetVerdict Decide(const ReportsOfSet& reported, std::uint32_t divisor, const Group& group,
                      const Roster& roster, EventOutcome& outcome) {
  ParameterSet& set = *reported.set;
  for (const v1::SetReport* report : reported.reports) {
    if (report != nullptr && report->skipped() && report->leave_divisor()) --divisor;
  }
  v1::SetVerdict verdict = set.Decide(reported.reports, std::max(divisor, 1U));
  if (set.TakeNewlyMissing()) {
    outcome.findings.push_back(
        MissingGradientNote(set.Status(group.name(), group.ranks()), roster));
  }
  set.drift().OnStep(verdict.used(), set, roster, outcome.findings);
  return verdict;
}

// Returns how long the average member waited, or zero unless every member worked and was timed.
std::uint64_t CompareTimes(Group& group, const Roster& roster, Time now, EventOutcome& outcome) {
  std::vector<const v1::PhaseTimes*> times;
  times.reserve(group.size());
  std::uint64_t steps = 1;
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    const auto& reports = group.head(member)->operation.step().reports();
    const bool timed = !reports.empty() && !reports[0].skipped() && reports[0].has_times();
    times.push_back(timed ? &reports[0].times() : nullptr);
    steps = std::max(steps, roster[group.ranks()[member]].steps);
  }
  const std::uint64_t wait_us =
      std::ranges::count(times, nullptr) > 0
          ? 0
          : group.stragglers().Observe(times, group.ranks(), roster, outcome.findings);
  group.timeline().Add(steps - 1, times, wait_us, now);
  return wait_us;
}

// Present if a member that follows refuses to.
std::optional<v1::Uneven> RefuseUneven(const Group& group) {
  if (group.following() == 0) return std::nullopt;
  v1::Uneven uneven;
  bool refused = false;
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    const v1::Operation& operation = group.head(member)->operation;
    if (!operation.has_follow()) continue;
    uneven.add_joined_ranks(group.ranks()[member]);
    refused |= operation.follow().refuse_uneven();
  }
  if (!refused) return std::nullopt;
  std::sort(uneven.mutable_joined_ranks()->begin(), uneven.mutable_joined_ranks()->end());
  return uneven;
}

// Every head is a step or a follow, and at least one is a step.
void CompleteStep(Group& group, Roster& roster, Time now, EventOutcome& outcome) {
  const std::map<std::uint32_t, ReportsOfSet> by_set = CollectReports(group);
  const std::uint32_t stepping = group.size() - group.following();
  for (const auto& [id, reported] : by_set) {
    if (reported.count == stepping) continue;
    outcome.stop = OperationMismatch(group, roster, now);
    return;
  }
  v1::Answer answer;
  if (std::optional<v1::Uneven> uneven = RefuseUneven(group)) {
    *answer.mutable_uneven() = *std::move(uneven);
    for (const auto& [id, reported] : by_set) answer.mutable_uneven()->add_sets(id);
    ReplyToAll(group, std::move(answer), now, outcome);
    return;
  }
  for (const auto& [id, reported] : by_set) {
    outcome.stop = CheckRedeclaration(*reported.set, reported.reports, group, roster);
    if (outcome.stop) return;
    outcome.stop = CheckLateGradients(*reported.set, reported.reports, group, roster);
    if (outcome.stop) return;
  }

  std::uint32_t divisor = group.size();
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    const v1::Operation& operation = group.head(member)->operation;
    if (operation.has_step()) ++roster[group.ranks()[member]].steps;
    if (operation.follow().leave_divisor()) --divisor;
  }
  for (const auto& [id, reported] : by_set) {
    *answer.mutable_verdict()->add_sets() = Decide(reported, divisor, group, roster, outcome);
  }
  answer.mutable_verdict()->set_wait_us(CompareTimes(group, roster, now, outcome));
  ReplyToAll(group, std::move(answer), now, outcome);
}

v1::AllJoined AllJoined(const Group& group) {
  const auto followed = [&](std::uint32_t member) {
    return group.head(member)->operation.follow().steps_followed();
  };
  v1::AllJoined joined;
  for (std::uint32_t member = 1; member < group.size(); ++member) {
    if (followed(member) <= followed(joined.last_member())) joined.set_last_member(member);
  }
  return joined;
}

// Every member has a head, and the heads are alike.
void Complete(Group& group, Roster& roster, Time now, EventOutcome& outcome) {
  const v1::Operation& first = group.head(0)->operation;
  v1::Answer answer;
  if (first.has_framework_collective()) {
    if (auto mismatch = CheckArguments(group, roster)) {
      outcome.findings.push_back(*std::move(mismatch));
    }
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
    *answer.mutable_all_joined() = AllJoined(group);
  } else {
    CompleteStep(group, roster, now, outcome);
    return;
  }
  ReplyToAll(group, std::move(answer), now, outcome);
}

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

void Advance(Group& group, Roster& roster, Time now, EventOutcome& outcome) {
  while (!outcome.stop) {
    group.CompareHeads(now);
    const bool all_arrived = group.arrived() == group.size();
    if (const std::optional<Time> since = group.conflict_since()) {
      if (all_arrived || now - *since >= kMismatchGrace) {
        outcome.stop = ExplainConflict(group, roster, now);
      }
      return;
    } else if (all_arrived) {
      Complete(group, roster, now, outcome);
    } else {
      const std::uint32_t gone = group.departed_without_head();
      const std::uint32_t still_waiting = group.arrived() - (group.departed() - gone);
      if (gone > 0 && still_waiting > 0) outcome.group_missing_member = &group;
      return;
    }
  }
}

}  // namespace gradsync::server
