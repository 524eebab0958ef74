#include "server/core/job/resume.h"

#include <utility>

#include "common/resumed_set.h"
#include "common/status_macros.h"
#include "server/core/state/group.h"
#include "server/core/state/validation.h"

namespace gradsync::server {
namespace {

void Reply(const Membership& seat, const v1::Operation& operation, v1::Answer answer,
           EventOutcome& progress) {
  answer.clear_request();
  progress.answers.push_back({seat.group->ranks()[seat.member], operation.request(),
                              std::make_shared<v1::Answer>(std::move(answer))});
}

// The members that went on may have released a set since, and so brought no news of it.
absl::Status ApplyToSets(const Membership& seat, const v1::Operation& operation,
                         const v1::Answer& answer) {
  std::vector<v1::ResumedSet> changed;
  if (answer.has_registered()) {
    changed.push_back(NewResumedSet(operation.register_set(), answer.registered()));
  }
  for (const v1::SetVerdict& verdict : answer.verdict().sets()) {
    const auto set = seat.group->sets().find(verdict.set());
    if (set == seat.group->sets().end() || set->second->steps() != verdict.step()) continue;
    AdvanceResumedSet(operation, verdict, changed.emplace_back(set->second->AsResumed()));
  }
  for (const v1::ResumedSet& set : changed) {
    GRADSYNC_RETURN_IF_ERROR(ValidateResumedSet(set));
    seat.group->RestoreSet(seat.member, set);
  }
  return absl::OkStatus();
}

// Ends an operation that came at `place`, which is complete. Moves `place` on.
absl::Status Repeat(const Membership& seat, const v1::Operation& operation, std::uint64_t& place,
                    EventOutcome& progress) {
  const v1::Answer* answer = seat.group->ledger().AnswerAt(place);
  ++place;
  if (!IsAnswered(operation)) return absl::OkStatus();
  if (answer != nullptr) {
    GRADSYNC_RETURN_IF_ERROR(ApplyToSets(seat, operation, *answer));
    Reply(seat, operation, *answer, progress);
  } else if (operation.has_framework_collective()) {
    // The members that went on did not block on it, and so hold no answer.
    v1::Answer matched;
    matched.mutable_matched();
    Reply(seat, operation, std::move(matched), progress);
  } else {
    return Malformed("no member holds the answer at place ", place - 1, " of its group");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<v1::Operation>> Reconcile(const Membership& seat,
                                                     const v1::ResumedGroup& resumed,
                                                     std::uint64_t last_request,
                                                     EventOutcome& progress) {
  Group& group = *seat.group;
  AnswerLog& ledger = group.ledger();
  const std::uint64_t completed_before = ledger.completed();
  ledger.Merge(resumed);
  ledger.Acknowledge(seat.member, resumed.known());
  group.RestoreSets(seat.member, resumed);

  for (std::uint32_t member = 0; completed_before < ledger.completed() && member < group.size();
       ++member) {
    for (std::uint64_t place = completed_before;
         place < ledger.completed() && group.head(member) != nullptr; group.Pop(member)) {
      GRADSYNC_RETURN_IF_ERROR(
          Repeat({&group, member}, group.head(member)->operation, place, progress));
    }
  }

  std::vector<v1::Operation> fresh;
  std::uint64_t place = resumed.known();
  for (const v1::Operation& operation : resumed.operations()) {
    if (place < ledger.completed()) {
      GRADSYNC_RETURN_IF_ERROR(Repeat(seat, operation, place, progress));
    } else if (operation.request() > last_request) {
      fresh.push_back(operation);
    }
  }
  return fresh;
}

}  // namespace gradsync::server
