#include "server/core/detectors/detectors.h"

#include <algorithm>
#include <utility>

#include "common/text.h"
#include "server/core/base/limits.h"
#include "server/core/detectors/bypass.h"
#include "server/core/detectors/collective_arguments.h"
#include "server/core/detectors/mixed_parameters.h"
#include "server/core/state/waits.h"

namespace gradsync::server {

void Detectors::OnSetStep(const Group& group, const ParameterSet& set, const SetStepRecord& step,
                          EventOutcome& outcome) {
  PerSet& detectors = DetectorsOf(set);
  if (detectors.missing_gradients.Observe(set.parameters(), set.differentiable(), step)) {
    outcome.findings.push_back(MissingGradientNote(StatusOf(group, set), roster_));
  }
  // Fingerprints of the old parameters cannot be compared with those of the new.
  if (step.replaced_parameters) detectors.drift = {};
  detectors.drift.OnStep(step.used, set, roster_, outcome.findings);
}

void Detectors::OnStepTimes(const Group& group, const StepTimesRecord& times,
                            EventOutcome& outcome) {
  if (!times.complete) return;
  by_group_[&group].stragglers.Observe(times.by_member, group.ranks(), roster_, outcome.findings);
}

void Detectors::OnFrameworkCollective(const Group& group, EventOutcome& outcome) const {
  std::optional<FindingDraft> mismatch = CheckContents(group, watched_, roster_);
  if (!mismatch) mismatch = CheckArguments(group, roster_);
  if (mismatch) outcome.findings.push_back(*std::move(mismatch));
}

void Detectors::OnBackwardRecords(const Group& group, std::span<const v1::BackwardRecord> records,
                                  EventOutcome& outcome) {
  by_group_[&group].watched_gradients.Observe(records, group, watched_, roster_, outcome.findings);
}

void Detectors::OnReplicaCheck(std::uint32_t rank, const Group& group,
                               const v1::ReplicaCheck& check, EventOutcome& outcome) {
  by_group_[&group].replica_checks.Add(rank, check, group.size(), roster_, outcome.findings);
}

void Detectors::OnUnreducedUpdate(std::uint32_t rank, const v1::UnreducedUpdate& update,
                                  EventOutcome& outcome) const {
  outcome.findings.push_back(UnreducedUpdateStop(rank, update, roster_));
}

void Detectors::OnBatchDigest(std::uint32_t rank, const Group& group,
                              const v1::BatchDigest& batches, EventOutcome& outcome) {
  if (auto draft = repeated_data_.Add(rank, group, batches, roster_)) {
    outcome.findings.push_back(*std::move(draft));
  }
}

void Detectors::OnRepeatedOrder(std::uint32_t rank, const v1::RepeatedOrder& order,
                                EventOutcome& outcome) {
  if (auto draft = repeated_data_.Add(rank, order, roster_)) {
    outcome.findings.push_back(*std::move(draft));
  }
}

void Detectors::OnTransferSizeMismatch(const TransferSizeMismatch& mismatch,
                                       EventOutcome& outcome) const {
  outcome.findings.push_back(TransferSizeFinding(mismatch, roster_));
}

void Detectors::OnFingerprint(std::uint32_t rank, const Group& group,
                              const v1::Fingerprint& fingerprint, EventOutcome& outcome) {
  // The parameter set may have been released since the fingerprint was taken.
  const auto found = group.sets().find(fingerprint.set());
  if (found == group.sets().end()) return;
  const ParameterSet& set = *found->second;
  DetectorsOf(set).drift.Add(rank, fingerprint, group.size(), set, roster_, outcome.findings);
}

void Detectors::OnDeviceClaim(std::uint32_t rank, const Group& group, const v1::DeviceClaim& claim,
                              EventOutcome& outcome) {
  outcome.stop = devices_.Add(rank, group, claim, roster_);
}

void Detectors::OnNonFinite(std::uint32_t rank, const Group& group, const v1::NonFinite& seen,
                            Time now) {
  non_finite_.Add(rank, group, seen, now);
}

void Detectors::OnNonFiniteUpdate(std::uint32_t rank, const Group& group,
                                  const v1::NonFiniteUpdate& update, Time now) {
  non_finite_.AddUpdate(rank, group, update, now);
}

void Detectors::OnDataParallelUse(std::uint32_t rank, const v1::DataParallelUse& use,
                                  EventOutcome& outcome) {
  if (roster_.size() == 1 || std::exchange(saw_data_parallel_, true)) return;
  outcome.findings.push_back(
      {DataParallelWarning(rank, Clip(use.call_site(), kMaxTextBytes), roster_)});
}

std::vector<FindingDraft> Detectors::CheckRanks(Time now) {
  std::erase_if(by_set_, [](const auto& entry) { return entry.first.expired(); });
  std::vector<FindingDraft> findings;
  if (auto draft = non_finite_.Check(roster_, now)) findings.push_back(*std::move(draft));
  if (auto draft = silence_.Check(roster_, settings_, now)) findings.push_back(*std::move(draft));
  return findings;
}

void Detectors::CheckWaits(std::span<const std::unique_ptr<Group>> groups,
                           const PeerTransfers& transfers, Time now, EventOutcome& outcome) {
  const Waits waits = FindWaits(roster_, transfers, now);
  deadlocks_.Check(waits, roster_, now, outcome);
  if (outcome.stop) return;

  Duration usual_step{};
  bool under_way = false;
  for (const std::unique_ptr<Group>& group : groups) {
    usual_step = std::max(usual_step, group->pace().UsualStep());
    under_way |= group->pace().under_way();
  }
  const Duration warning = StallWarningTime(usual_step, under_way, settings_);
  stalls_.Check(waits, warning, settings_, roster_, now, outcome);
  hangs_.Check(waits, warning, under_way, settings_, roster_, now, outcome);
}

std::optional<FindingDraft> Detectors::Flush(Time now) {
  return non_finite_.Check(roster_, now, /*wait=*/false);
}

void Detectors::Forget(const Group& group) {
  by_group_.erase(&group);
  devices_.Forget(group);
  repeated_data_.Forget(group);
}

void Detectors::DescribeWatched(const Group& group, v1::JobStatus& status) const {
  const auto found = by_group_.find(&group);
  if (found != by_group_.end()) found->second.watched_gradients.Describe(group, status);
}

v1::SetStatus Detectors::StatusOf(const Group& group, const ParameterSet& set) const {
  v1::SetStatus status = set.Status(group.name(), group.ranks());
  const auto found = by_set_.find(set.weak_from_this());
  if (found != by_set_.end() && found->second.restores == set.restores()) {
    found->second.missing_gradients.Describe(set.parameters(), group.ranks(), status);
  }
  return status;
}

Detectors::PerSet& Detectors::DetectorsOf(const ParameterSet& set) {
  PerSet& detectors = by_set_[set.weak_from_this()];
  if (detectors.restores != set.restores()) detectors = {.restores = set.restores()};
  return detectors;
}

}  // namespace gradsync::server
