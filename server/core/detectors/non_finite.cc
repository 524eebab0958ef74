#include "server/core/detectors/non_finite.h"

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/rank_text.h"
#include "server/core/findings/evidence.h"

namespace gradsync::server {
namespace {

constexpr Duration kWaitForOtherRanks = std::chrono::milliseconds(300);
constexpr int kMaxNamesShown = 4;
constexpr std::size_t kStepsRemembered = 8;

std::string DescribeParameters(const v1::NonFinite& seen) {
  const int shown = std::min(seen.parameters_size(), kMaxNamesShown);
  std::string text =
      Printable(absl::StrJoin(seen.parameters().begin(), seen.parameters().begin() + shown, ", "));
  if (std::cmp_greater(seen.parameter_count(), shown)) {
    absl::StrAppend(&text, " and ", seen.parameter_count() - shown, " more");
  }
  return text;
}

// The warning that says on which ranks the NaN began. Blames no rank if that was on every member.
v1::Finding Origin(const NonFiniteDetector::NonFiniteStep& affected, const Roster& roster) {
  Ranks ranks;
  Tally seen;
  bool may_have_spread = false;
  for (const auto& [rank, message] : affected.by_rank) {
    ranks.push_back(rank);
    may_have_spread |= message.may_have_spread();
    seen.Add(rank,
             absl::StrCat(message.may_have_spread() ? "after exchanging tensors with other ranks"
                                                    : "before averaging",
                          ", not finite in ", DescribeParameters(message)));
  }
  const v1::NonFinite& first = affected.by_rank.begin()->second;
  const bool everywhere = affected.members > 1 && ranks.size() == affected.members;
  v1::Finding finding = NewFinding(
      v1::FINDING_KIND_NON_FINITE, v1::SEVERITY_WARNING,
      absl::StrCat(everywhere ? "every rank" : NameRanks(ranks),
                   " had NaN or infinity in the gradient of ", Printable(first.parameters(0)),
                   ", in step ", affected.step, " of ", Quote(first.model()), "."),
      everywhere ? Ranks() : ranks, roster);
  std::set<std::string> listed;
  for (const auto& [rank, message] : affected.by_rank) {
    for (const std::string& name : message.parameters()) {
      if (listed.insert(name).second) finding.add_parameters(name);
    }
  }
  seen.AddTo(finding);
  finding.set_spoils_weights(true);
  if (first.overflowed_steps() > 0) {
    finding.set_advice(absl::StrCat("It has lasted for ", first.overflowed_steps(),
                                    " steps, so no loss scale will cure it. Look at the weights."));
  } else if (may_have_spread) {
    finding.set_advice(
        "It may have begun on any rank that these exchange tensors with, such as their "
        "tensor-parallel group. Look at their batches, the learning rate and unstable operations.");
  } else if (everywhere || affected.members == 1) {
    finding.set_advice(
        "Look at the learning rate, the loss scale, the inputs and unstable operations. Parameters "
        "are listed from the loss backwards.");
  } else {
    finding.set_advice(
        "The other ranks told of none, so start with that batch: look for a corrupt sample or "
        "label, or an input at which the loss has no slope.");
  }
  return finding;
}

std::string DescribeOutcome(const v1::NonFiniteUpdate& update) {
  switch (update.outcome()) {
    case v1::UPDATE_OUTCOME_PREVENTED:
      return " The job was stopped before the optimizer applied it.";
    case v1::UPDATE_OUTCOME_UNDONE:
      return " The optimizer applied it. The weights were put back, but its own state may be "
             "spoiled.";
    default:
      return absl::StrCat(" The weights are spoiled from step ", update.step(), " on.");
  }
}

}  // namespace

void NonFiniteDetector::Add(std::uint32_t rank, const Group& group, const v1::NonFinite& seen,
                            Time now) {
  NonFiniteStep blank{{&group, seen.model()}, group.size(), seen.step(), now, {}};
  Remember(rank, blank, seen);
  if (seen.quiet()) return;
  const Model model = blank.model;
  const bool continues = spread_ && spread_->first == model && seen.step() <= spread_->second + 1;
  if (!unreported_ && !continues) {
    unreported_ = blank;
    spread_ = {model, seen.step()};
  }
  if (continues) spread_->second = std::max(spread_->second, seen.step());
  if (!unreported_ || unreported_->model != model || seen.step() > unreported_->step) return;
  if (seen.step() < unreported_->step) {
    blank.since = unreported_->since;
    unreported_ = blank;
  }
  unreported_->by_rank[rank] = seen;
}

void NonFiniteDetector::Remember(std::uint32_t rank, const NonFiniteStep& blank,
                                 const v1::NonFinite& seen) {
  const auto known = std::ranges::find_if(recent_, [&](const NonFiniteStep& affected) {
    return affected.model == blank.model && affected.step == blank.step;
  });
  (known == recent_.end() ? recent_.emplace_back(blank) : *known).by_rank[rank] = seen;
  if (recent_.size() > kStepsRemembered) recent_.pop_front();
}

void NonFiniteDetector::AddUpdate(std::uint32_t rank, const Group& group,
                                  const v1::NonFiniteUpdate& update, Time now) {
  const Model model{&group, update.model()};
  if (!update_) update_ = {model, rank, update, now};
  const v1::UpdateOutcome worst = std::max(update_->message.outcome(), update.outcome());
  if (update_->model == model && update.step() < update_->message.step()) {
    update_ = {model, rank, update, update_->since};
  }
  update_->message.set_outcome(worst);
}

std::optional<FindingDraft> NonFiniteDetector::Check(const Roster& roster, Time now, bool wait) {
  if (update_) {
    if (wait && now - update_->since < kWaitForOtherRanks) return std::nullopt;
    FindingDraft stop{.finding = UpdateStop(*update_, roster), .adjustable = false};
    update_.reset();
    unreported_.reset();
    return stop;
  }
  if (!unreported_ || (wait && now - unreported_->since < kWaitForOtherRanks)) return std::nullopt;
  const NonFiniteStep affected = *std::move(unreported_);
  unreported_.reset();
  Ranks ranks;
  for (const auto& [rank, message] : affected.by_rank) ranks.push_back(rank);
  const std::string& parameter = affected.by_rank.begin()->second.parameters(0);
  return FindingDraft{Origin(affected, roster), absl::StrCat(FormatRankSet(ranks), "/", parameter)};
}

v1::Finding NonFiniteDetector::UpdateStop(const Update& update, const Roster& roster) const {
  const auto find_step = [&](std::uint64_t step) -> const NonFiniteStep* {
    const auto found = std::ranges::find_if(recent_, [&](const NonFiniteStep& affected) {
      return affected.model == update.model && affected.step == step;
    });
    return found == recent_.end() ? nullptr : &*found;
  };
  const v1::NonFiniteUpdate& message = update.message;
  v1::Finding finding;
  const NonFiniteStep* origin = nullptr;  // The earliest step that went into the update.
  for (const NonFiniteStep& affected : recent_) {
    if (affected.model == update.model && affected.step <= message.step() &&
        message.step() - affected.step <= message.accumulated_steps() &&
        (origin == nullptr || affected.step < origin->step)) {
      origin = &affected;
    }
  }
  if (origin != nullptr) {
    // Accumulated gradients keep an earlier step's NaN, which by then is on every rank. So go back
    // to the step in which only some ranks had it.
    while (origin->by_rank.size() == origin->members && origin->step > 0 &&
           find_step(origin->step - 1) != nullptr) {
      origin = find_step(origin->step - 1);
    }
    finding = Origin(*origin, roster);
  } else {
    finding = NewFinding(
        v1::FINDING_KIND_NON_FINITE, v1::SEVERITY_STOP,
        absl::StrCat("rank ", update.rank, " has NaN or infinity in the gradient of ",
                     message.parameter().empty() ? "a parameter" : Printable(message.parameter()),
                     ", at step ", message.step(), " of ", Quote(message.model()), "."),
        {}, roster);
    if (!message.parameter().empty()) finding.add_parameters(message.parameter());
    finding.set_advice("No rank told of it before averaging, so its origin is not known.");
  }
  finding.set_severity(v1::SEVERITY_STOP);
  finding.set_spoils_weights(message.outcome() != v1::UPDATE_OUTCOME_PREVENTED);
  absl::StrAppend(finding.mutable_summary(), DescribeOutcome(message));
  absl::StrAppend(finding.mutable_advice(),
                  " To train past such batches, skip the optimizer's step when the gradients' norm "
                  "is not finite.");
  return finding;
}

}  // namespace gradsync::server
