#include "server/core/detectors/replica_drift.h"

#include <algorithm>
#include <cstddef>

#include "absl/strings/str_cat.h"
#include "common/bitmap.h"
#include "common/rank_text.h"
#include "server/core/base/limits.h"
#include "server/core/detectors/bypass.h"
#include "server/core/findings/evidence.h"

namespace gradsync::server {
namespace {

// How many steps a round waits for missing fingerprints. A GPU's fingerprint arrives a few steps
// after it was taken.
constexpr std::uint64_t kStepsAwaited = 20;
constexpr std::size_t kMaxComparisonsBetweenSteps = 32;

constexpr const char* kHowToExempt =
    " List parameters that are meant to differ in _ddp_params_and_buffers_to_ignore.";

}  // namespace

void DriftDetector::Add(std::uint32_t rank, const v1::Fingerprint& fingerprint,
                        std::uint32_t group_size, const ParameterSet& set, const Roster& roster,
                        std::vector<FindingDraft>& findings) {
  const int count = set.parameters().specs_size();
  if (fingerprint.norms_size() != count || fingerprint.projections_size() != count) return;
  if (fingerprint.between_steps()) {
    AddBetweenSteps(rank, fingerprint, set, roster, findings);
    return;
  }
  if (!round_steps_ || fingerprint.steps() > *round_steps_) {
    EndRound(set, roster, findings);
    round_steps_ = fingerprint.steps();
    const std::string trained =
        Without(ever_used_.value_or(set.differentiable()), fingerprint.frozen());
    round_ = {ReplicaClusters(trained),
              ReplicaClusters(Without(std::string((count + 7) / 8, '\xFF'), trained)),
              {}};
  }
  if (!round_ || fingerprint.steps() != round_steps_ || !round_->heard.insert(rank).second) return;
  auto& round = *round_;
  NoteLocalUpdates(rank, fingerprint);
  round.trained.Add(rank, fingerprint, set.parameters());
  round.untrained.Add(rank, fingerprint, set.parameters());
  if (round.heard.size() == group_size) EndRound(set, roster, findings);
}

void DriftDetector::NoteLocalUpdates(std::uint32_t rank, const v1::Fingerprint& fingerprint) {
  if (fingerprint.unsynced_updates() == 0 && fingerprint.bypassed_updates() == 0) return;
  LocalUpdates& known = local_updates_[rank];
  known.has_new_unsynced |= fingerprint.unsynced_updates() > known.unsynced;
  known.has_new_bypassed |= fingerprint.bypassed_updates() > known.bypassed;
  known.unsynced = std::max(known.unsynced, fingerprint.unsynced_updates());
  known.bypassed = std::max(known.bypassed, fingerprint.bypassed_updates());
  known.bypass_site = Clip(fingerprint.bypass_site(), kMaxNameBytes);
}

void DriftDetector::AddBetweenSteps(std::uint32_t rank, const v1::Fingerprint& fingerprint,
                                    const ParameterSet& set, const Roster& roster,
                                    std::vector<FindingDraft>& findings) {
  NoteLocalUpdates(rank, fingerprint);
  ReplicaClusters& replicas =
      between_steps_
          .try_emplace({fingerprint.bypassed_updates(), fingerprint.steps()},
                       Without(set.differentiable(), fingerprint.frozen()))
          .first->second;
  replicas.Add(rank, fingerprint, set.parameters());
  if (replicas.differ()) ReportBypass(replicas, set, roster, findings);
  if (between_steps_.size() > kMaxComparisonsBetweenSteps)
    between_steps_.erase(between_steps_.begin());
}

void DriftDetector::OnStep(const std::string& used, const ParameterSet& set, const Roster& roster,
                           std::vector<FindingDraft>& findings) {
  AddBits(ever_used_ ? *ever_used_ : ever_used_.emplace(), used);
  if (round_steps_ && set.steps() > *round_steps_ + kStepsAwaited) EndRound(set, roster, findings);
}

void DriftDetector::EndRound(const ParameterSet& set, const Roster& roster,
                             std::vector<FindingDraft>& findings) {
  if (!round_) return;
  const Round round = *std::move(round_);
  round_.reset();
  if (round.heard.size() < 2) return;

  if (!round.trained.differ()) {
    trained_rounds_differing_ = 0;
    last_agreed_ = round_steps_;
    reported_bypass_ = false;
    for (auto& [rank, updates] : local_updates_) {
      updates.has_new_unsynced = updates.has_new_bypassed = false;
    }
  } else if (!ReportBypass(round.trained, set, roster, findings) &&
             ++trained_rounds_differing_ == 2) {
    findings.push_back(TrainedDrift(round.trained, set, roster));
  }

  if (!round.untrained.differ() || reported_bypass_) {
    untrained_rounds_differing_ = 0;
  } else if (++untrained_rounds_differing_ == 2) {
    v1::Finding finding = Drift(round.untrained, set, roster);
    finding.set_advice(absl::StrCat(
        "These parameters are frozen or have had no gradient, so nothing keeps them equal.",
        kHowToExempt));
    findings.push_back({std::move(finding), "untrained, of " + set.name()});
  }
}

bool DriftDetector::ReportBypass(const ReplicaClusters& replicas, const ParameterSet& set,
                                 const Roster& roster, std::vector<FindingDraft>& findings) {
  if (reported_bypass_) return true;
  std::map<std::uint32_t, std::string> sites;
  for (const auto& [rank, updates] : local_updates_) {
    if (updates.has_new_bypassed) sites[rank] = updates.bypass_site;
  }
  if (sites.empty()) return false;
  reported_bypass_ = true;
  v1::Finding finding = BypassStop(set.name(), sites, roster);
  replicas.Describe(set.parameters(), finding);
  findings.push_back({std::move(finding), "of " + set.name()});
  return true;
}

v1::Finding DriftDetector::Drift(const ReplicaClusters& replicas, const ParameterSet& set,
                                 const Roster& roster) const {
  const Ranks odd = replicas.OddRanks();
  v1::Finding finding = NewFinding(
      v1::FINDING_KIND_REPLICA_DRIFT, v1::SEVERITY_WARNING,
      absl::StrCat("the parameters of ", Quote(set.name()), " on ", NameRanks(odd),
                   " differ from those on ", NameRanks(replicas.reference()), " after ",
                   Count(round_steps_.value_or(0), "step"), ", as they did at the check before."),
      odd, roster);
  finding.set_spoils_weights(true);
  replicas.Describe(set.parameters(), finding);
  return finding;
}

// Drift in trained parameters stops the job, except after no_sync or join(). There replicas differ
// under stock DDP too, and the script may intend that, so the finding is only a warning.
FindingDraft DriftDetector::TrainedDrift(const ReplicaClusters& replicas, const ParameterSet& set,
                                         const Roster& roster) const {
  v1::Finding finding = Drift(replicas, set, roster);
  if (last_agreed_) {
    AddEvidence({}, "they last agreed after " + Count(*last_agreed_, "step"), finding);
  }
  Ranks unsynced;
  for (const auto& [rank, updates] : local_updates_) {
    if (updates.has_new_unsynced) unsynced.push_back(rank);
  }
  if (!unsynced.empty()) {
    AddEvidence(unsynced, "applied gradients that were wholly under no_sync", finding);
    finding.set_advice(
        "Nothing averages such gradients. If that is not meant, run the last backward before each "
        "optimizer step outside no_sync.");
  } else if (set.followed()) {
    finding.set_advice(
        "A rank was out of data inside join(). It does not step its optimizer meanwhile, so state "
        "such as momentum can differ afterwards. Give every rank the same number of batches.");
  } else {
    finding.set_severity(v1::SEVERITY_STOP);
    finding.set_advice(absl::StrCat(
        replicas.LearningRatesDiffer()
            ? "Their learning rates differ. See that no scheduler reads a rank's own loss."
            : "Look for what only some ranks do: a change to gradients after backward, a skipped "
              "step, or a checkpoint that is loaded.",
        kHowToExempt));
  }
  return {std::move(finding), "of " + set.name()};
}

}  // namespace gradsync::server
