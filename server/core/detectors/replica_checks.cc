#include "server/core/detectors/replica_checks.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/bitmap.h"
#include "common/module_names.h"
#include "common/protocol.h"
#include "common/rank_text.h"
#include "common/tensors.h"
#include "server/core/findings/descriptions.h"
#include "server/core/findings/evidence.h"

namespace gradsync::server {
namespace {

constexpr std::size_t kSeriesKept = 16;
constexpr std::size_t kOpenRoundsKept = 8;
constexpr std::size_t kUnreducedNamesKept = 32;

constexpr const char* kSyncLastBackward =
    "When accumulating gradients, it is the last backward before each optimizer step that must "
    "synchronise: run it outside no_sync, or after set_requires_gradient_sync(True).";

// The finding for replicas that differ in `drifted`, a bitmap. It has no advice yet.
std::optional<v1::Finding> DriftOf(const ReplicaClusters& values, const std::string& drifted,
                                   const v1::ReplicaCheck& check, const char* unit,
                                   const Roster& roster) {
  if (!AnyBit(drifted)) return std::nullopt;
  const ReplicaClusters replicas = values.Only(drifted, check.parameters());
  if (!replicas.differ()) return std::nullopt;
  const Ranks odd = replicas.OddRanks();
  v1::Finding finding = NewFinding(
      v1::FINDING_KIND_REPLICA_DRIFT, v1::SEVERITY_WARNING,
      absl::StrCat("the parameters", check.model().empty() ? "" : " of " + Quote(check.model()),
                   " on ", NameRanks(odd), " differ from their replicas on ",
                   NameRanks(replicas.reference()), " after ", Count(check.round(), unit),
                   ", as they did at the check before."),
      odd, roster);
  finding.set_spoils_weights(true);
  replicas.Describe(check.parameters(), finding);
  return finding;
}

// A finding whose summary is `before`, the parameters in the bitmap `chosen`, and `after`.
v1::Finding UnaveragedFinding(v1::Severity severity, const std::string& before,
                              const std::string& chosen, const std::string& after,
                              const v1::Parameters& parameters, const Roster& roster) {
  std::vector<std::string> names;
  ForEachBit(chosen, [&](std::size_t index) {
    names.push_back(parameters.specs(static_cast<int>(index)).name());
  });
  // The check may cover only part of a module, so no module is named in place of its parameters.
  v1::Finding finding =
      NewFinding(v1::FINDING_KIND_UNAVERAGED_GRADIENT, severity,
                 absl::StrCat(before, ModuleNames({}).List(names), after), {}, roster);
  finding.mutable_parameters()->Add(names.begin(), names.end());
  finding.set_spoils_weights(true);
  return finding;
}

}  // namespace

std::string ReplicaChecks::Suspects::Confirm(const std::string& now) {
  std::string confirmed = InBoth(std::exchange(last_round, now), now);
  RemoveBits(confirmed, reported);
  AddBits(reported, confirmed);
  return confirmed;
}

ReplicaChecks::Series& ReplicaChecks::SeriesOf(const v1::ReplicaCheck& check) {
  const auto found = std::ranges::find_if(series_, [&](const Series& series) {
    return series.likeness == check.likeness() && series.model == check.model() &&
           std::ranges::equal(series.parameters.specs(), check.parameters().specs(), SameTensor);
  });
  if (found != series_.end()) {
    series_.splice(series_.end(), series_, found);
  } else {
    if (series_.size() == kSeriesKept) series_.pop_front();
    series_.push_back({check.likeness(), check.model(), check.parameters()});
  }
  return series_.back();
}

void ReplicaChecks::Add(std::uint32_t rank, const v1::ReplicaCheck& check, std::uint32_t group_size,
                        const Roster& roster, std::vector<FindingDraft>& findings) {
  Series& series = SeriesOf(check);
  const std::string all = DifferentiableBitmap(series.parameters);
  // One update with the wrong gradients may move a weight by less than rounding is allowed to.
  const bool exact = check.likeness() == v1::LIKENESS_UNSYNCED;
  Round& round =
      series.open
          .try_emplace(check.round(), Round{ReplicaClusters(all, exact), ReplicaClusters(all)})
          .first->second;
  if (!round.heard.insert(rank).second) return;
  round.values.Add(rank, check.values(), series.parameters);
  round.moments.insert(check.moment());
  round.may_be_split |= check.may_be_split();
  AddBits(round.trained, Without(all, check.values().frozen()));
  if (check.likeness() != v1::LIKENESS_REPLICAS) {
    round.gradients.Add(rank, check.gradients(), series.parameters);
    for (int index = 0; index < check.gradients().norms_size(); ++index) {
      if (check.gradients().norms(index) > 0) SetBit(round.has_gradient, index);
    }
  }
  if (round.heard.size() < group_size || round.moments.size() > 1) {
    if (series.open.size() > kOpenRoundsKept) series.open.erase(series.open.begin());
    return;
  }
  if (check.likeness() == v1::LIKENESS_REPLICAS) {
    JudgeReplicas(series, round, check, roster, findings);
  } else if (check.likeness() == v1::LIKENESS_UNMANAGED) {
    JudgeUnmanaged(series, round, check, roster, findings);
  } else {
    JudgeUnsynced(series, round, check, roster, findings);
  }
  series.open.erase(series.open.begin(), series.open.upper_bound(check.round()));
}

void ReplicaChecks::JudgeReplicas(Series& series, const Round& round, const v1::ReplicaCheck& check,
                                  const Roster& roster, std::vector<FindingDraft>& findings) {
  const std::string differing = round.values.DifferingParameters(series.parameters);
  const std::string trained = InBoth(differing, round.trained);
  if (check.round() == 0) series.differed_at_first = AnyBit(differing);
  if (!AnyBit(trained)) series.last_agreed = check.round();
  if (auto drift = DriftOf(round.values, series.trained.Confirm(trained), check, "step", roster)) {
    drift->set_severity(v1::SEVERITY_STOP);
    if (series.last_agreed) {
      AddEvidence({}, "they last agreed after " + Count(*series.last_agreed, "step"), *drift);
    }
    drift->set_advice(
        series.differed_at_first && !series.last_agreed
            ? "They differed at the first step, and the framework does not make replicas equal. "
              "Give "
              "all ranks the same seed while they build the model, or load the same weights."
            : "Look for what only some ranks do, such as a skipped step or another learning rate. "
              "Under tensor parallelism, the ranks of a group must also have the same inputs and "
              "dropout.");
    findings.push_back({*std::move(drift), "of " + series.model});
  }
  const std::string untrained = series.untrained.Confirm(Without(differing, round.trained));
  if (auto drift = DriftOf(round.values, untrained, check, "step", roster)) {
    drift->set_advice(
        "These parameters are frozen or have had no gradient, so nothing keeps them equal.");
    findings.push_back({*std::move(drift), "untrained, of " + series.model});
  }
}

// No framework says that these parameters are replicas, so every finding here is only a warning.
void ReplicaChecks::JudgeUnmanaged(Series& series, const Round& round,
                                   const v1::ReplicaCheck& check, const Roster& roster,
                                   std::vector<FindingDraft>& findings) {
  const v1::Parameters& parameters = series.parameters;
  std::string differing = round.values.DifferingParameters(parameters);
  if (check.round() == 0)
    series.equal_at_first = Without(DifferentiableBitmap(parameters), differing);
  KeepBits(differing, InBoth(round.trained, round.has_gradient));
  const std::string local = InBoth(differing, round.gradients.DifferingParameters(parameters));

  const std::string averaged = series.trained.Confirm(Without(differing, local));
  if (auto drift = DriftOf(round.values, averaged, check, "update", roster)) {
    drift->set_advice(
        "Their gradients were equal at both checks. See that all ranks start from the same "
        "weights, "
        "and step their optimizers alike.");
    findings.push_back({*std::move(drift), "unmanaged"});
  }
  const std::string unaveraged =
      series.unaveraged.Confirm(round.may_be_split ? InBoth(local, series.equal_at_first) : local);
  if (!AnyBit(unaveraged)) return;
  v1::Finding finding = UnaveragedFinding(v1::SEVERITY_WARNING, "the gradients of ", unaveraged,
                                          " are not averaged, so each rank trains its own values.",
                                          parameters, roster);
  AddEvidence({round.heard.begin(), round.heard.end()},
              DescribeCall("gave the optimizer different gradients for them, and hold different "
                           "values, at two checks in a row",
                           check.call_site()),
              finding);
  finding.set_advice(
      "Put them inside the model before it is wrapped or sharded, or average their gradients "
      "before "
      "each update. If they are meant to differ, give --on-finding unaveraged-gradient=ignore.");
  findings.push_back({std::move(finding), "unmanaged"});
}

void ReplicaChecks::JudgeUnsynced(Series& series, const Round& round, const v1::ReplicaCheck& check,
                                  const Roster& roster, std::vector<FindingDraft>& findings) {
  const std::string parted = InBoth(round.values.DifferingParameters(series.parameters),
                                    round.gradients.DifferingParameters(series.parameters));
  if (!AnyBit(parted)) return;
  v1::Finding finding = UnaveragedFinding(
      v1::SEVERITY_STOP,
      absl::StrCat("an optimizer stepped after a backward under no_sync, and the replicas of ",
                   Quote(series.model), " now differ in "),
      parted, ".", series.parameters, roster);
  AddEvidence({round.heard.begin(), round.heard.end()},
              DescribeCall("gave the optimizer different gradients", check.call_site()), finding);
  finding.set_advice(kSyncLastBackward);
  findings.push_back({std::move(finding), "unsynced"});
}

FindingDraft UnreducedUpdateStop(std::uint32_t rank, const v1::UnreducedUpdate& update,
                                 const Roster& roster) {
  v1::Finding finding =
      NewFinding(v1::FINDING_KIND_UNAVERAGED_GRADIENT, v1::SEVERITY_STOP,
                 absl::StrCat("an optimizer steps while gradients of ",
                              Quote(Clip(update.model(), kMaxNameBytes)),
                              " have not been reduced, so the update would leave them out."),
                 {}, roster);
  std::vector<std::string> names;
  for (const std::string& name : update.parameters()) {
    if (names.size() < kUnreducedNamesKept) names.push_back(Clip(name, kMaxNameBytes));
  }
  finding.mutable_parameters()->Add(names.begin(), names.end());
  AddEvidence(
      {rank},
      absl::StrCat(DescribeCall("called the optimizer", Clip(update.call_site(), kMaxNameBytes)),
                   "\nwith gradients from a backward without synchronisation in ",
                   ModuleNames({}).List(names)),
      finding);
  finding.set_advice(kSyncLastBackward);
  return {std::move(finding), "unreduced"};
}

}  // namespace gradsync::server
