#include "server/core/job/resume.h"

#include <utility>

#include "common/resumed_set.h"
#include "common/status_macros.h"
#include "server/core/state/group.h"
#include "server/core/state/validation.h"

namespace gradsync::server {
namespace {

void Redeliver(const Membership& membership, const v1::Operation& operation, v1::Answer answer,
               EventOutcome& outcome) {
  answer.clear_request();
  outcome.answers.push_back({membership.group->ranks()[membership.member], operation.request(),
                             std::make_shared<v1::Answer>(std::move(answer))});
}

// Applies an earlier answer to the group's parameter sets. This is needed where the members that
// are ahead have since released a parameter set, and so did not send its newer state.
absl::Status ApplyToSets(const Membership& membership, const v1::Operation& operation,
                         const v1::Answer& answer) {
  std::vector<v1::ResumedSet> changed;
  if (answer.has_registered()) {
    changed.push_back(NewResumedSet(operation.register_set(), answer.registered()));
  }
  for (const v1::SetVerdict& verdict : answer.verdict().sets()) {
    const auto set = membership.group->sets().find(verdict.set());
    if (set == membership.group->sets().end() || set->second->steps() != verdict.step()) continue;
    AdvanceResumedSet(operation, verdict, changed.emplace_back(set->second->AsResumed()));
  }
  for (const v1::ResumedSet& set : changed) {
    GRADSYNC_RETURN_IF_ERROR(ValidateResumedSet(set));
    membership.group->RestoreSet(membership.member, set);
  }
  return absl::OkStatus();
}

// Answers an operation that the group has already completed, and increments `sequence_number`.
absl::Status AnswerAgain(const Membership& membership, const v1::Operation& operation,
                         std::uint64_t& sequence_number, EventOutcome& outcome) {
  const v1::Answer* answer = membership.group->answer_log().AnswerAt(sequence_number);
  ++sequence_number;
  if (!IsAnswered(operation)) return absl::OkStatus();
  if (answer != nullptr) {
    GRADSYNC_RETURN_IF_ERROR(ApplyToSets(membership, operation, *answer));
    Redeliver(membership, operation, *answer, outcome);
  } else if (operation.has_framework_collective()) {
    // The members that are ahead did not block on this collective, so they have no answer to it.
    v1::Answer matched;
    matched.mutable_matched();
    Redeliver(membership, operation, std::move(matched), outcome);
  } else {
    return Malformed("no member holds the answer at place ", sequence_number - 1, " of its group");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<v1::Operation>> Reconcile(const Membership& membership,
                                                     const v1::ResumedGroup& resumed,
                                                     std::uint64_t last_request,
                                                     EventOutcome& outcome) {
  Group& group = *membership.group;
  AnswerLog& answer_log = group.answer_log();
  const std::uint64_t completed_before = answer_log.completed();
  answer_log.Merge(resumed);
  answer_log.Acknowledge(membership.member, resumed.known());
  group.RestoreSets(membership.member, resumed);

  for (std::uint32_t member = 0; completed_before < answer_log.completed() && member < group.size();
       ++member) {
    for (std::uint64_t sequence_number = completed_before;
         sequence_number < answer_log.completed() && group.head(member) != nullptr;
         group.Pop(member)) {
      GRADSYNC_RETURN_IF_ERROR(
          AnswerAgain({&group, member}, group.head(member)->operation, sequence_number, outcome));
    }
  }

  std::vector<v1::Operation> fresh;
  std::uint64_t sequence_number = resumed.known();
  for (const v1::Operation& operation : resumed.operations()) {
    if (sequence_number < answer_log.completed()) {
      GRADSYNC_RETURN_IF_ERROR(AnswerAgain(membership, operation, sequence_number, outcome));
    } else if (operation.request() > last_request) {
      fresh.push_back(operation);
    }
  }
  return fresh;
}

}  // namespace gradsync::server
