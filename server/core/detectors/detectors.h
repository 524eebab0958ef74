// Owns all the detectors of one job, and passes each event to those that need it.
//
// To wire a detector in, make it a field of Detectors: directly if a job has one, or else in
// PerGroup or PerSet. Then call it from the method for the event that it reads, usually
// OnSetStep(), OnStepTimes() or CheckWaits(). docs/contributing.md lists the other steps of adding
// one.
//
// Detectors only diagnose. They can warn, stop the job and ask ranks for their stacks, but no
// verdict or plan depends on their state. Where the members' operations cannot be completed, job/
// calls a plain function in this folder to explain why, such as OperationMismatch().
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_DETECTORS_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_DETECTORS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "gradsync/v1/admin.pb.h"
#include "gradsync/v1/worker.pb.h"
#include "server/core/base/clock_types.h"
#include "server/core/base/finding_draft.h"
#include "server/core/detectors/bad_device.h"
#include "server/core/detectors/deadlock.h"
#include "server/core/detectors/first_cause.h"
#include "server/core/detectors/hang.h"
#include "server/core/detectors/missing_gradients.h"
#include "server/core/detectors/non_finite.h"
#include "server/core/detectors/rank_silent.h"
#include "server/core/detectors/repeated_data.h"
#include "server/core/detectors/replica_checks.h"
#include "server/core/detectors/replica_drift.h"
#include "server/core/detectors/stall.h"
#include "server/core/detectors/straggler.h"
#include "server/core/detectors/watched_gradients.h"
#include "server/core/state/event_outcome.h"
#include "server/core/state/group.h"
#include "server/core/state/parameter_set.h"
#include "server/core/state/peer_transfers.h"
#include "server/core/state/rank.h"
#include "server/core/state/step_record.h"
#include "server/core/state/watched_models.h"

namespace gradsync::server {

// All messages passed in have been validated, and `rank` is their sender. Findings, stops and
// requests for stacks are added to `outcome`.
class Detectors {
 public:
  // `roster` and `settings` are the job's, and must outlive this object. The only field of the
  // roster that detectors write is `Rank::stack`, which they clear when they ask for a new stack.
  Detectors(Roster& roster, const v1::Settings& settings) : roster_(roster), settings_(settings) {}

  // All members' reports of a step of `set` have come.
  void OnSetStep(const Group& group, const ParameterSet& set, const SetStepRecord& step,
                 EventOutcome& outcome);
  // Called once for each step of `group`, after OnSetStep() for each of the step's parameter sets.
  void OnStepTimes(const Group& group, const StepTimesRecord& times, EventOutcome& outcome);
  // The members of `group`, which are like ranks, have all sent their `records` of one backward.
  void OnBackwardRecords(const Group& group, std::span<const v1::BackwardRecord> records,
                         EventOutcome& outcome);
  // Every member of `group` is at one of the framework's collectives.
  void OnFrameworkCollective(const Group& group, EventOutcome& outcome) const;
  // A send and its receive have both begun, and their sizes do not fit.
  void OnTransferSizeMismatch(const TransferSizeMismatch& mismatch, EventOutcome& outcome) const;

  // What a rank has seen by itself. observation.proto describes these messages.
  void OnFingerprint(std::uint32_t rank, const Group& group, const v1::Fingerprint& fingerprint,
                     EventOutcome& outcome);
  void OnDeviceClaim(std::uint32_t rank, const Group& group, const v1::DeviceClaim& claim,
                     EventOutcome& outcome);
  void OnNonFinite(std::uint32_t rank, const Group& group, const v1::NonFinite& seen, Time now);
  void OnNonFiniteUpdate(std::uint32_t rank, const Group& group, const v1::NonFiniteUpdate& update,
                         Time now);
  void OnDataParallelUse(std::uint32_t rank, const v1::DataParallelUse& use, EventOutcome& outcome);

  // What a rank has seen of models that it only watches. watch.proto describes these messages.
  void OnWatchedModel(const v1::WatchedModel& model) { watched_.Add(model); }
  void OnReplicaCheck(std::uint32_t rank, const Group& group, const v1::ReplicaCheck& check,
                      EventOutcome& outcome);
  void OnUnreducedUpdate(std::uint32_t rank, const v1::UnreducedUpdate& update,
                         EventOutcome& outcome) const;
  void OnBatchDigest(std::uint32_t rank, const Group& group, const v1::BatchDigest& batches,
                     EventOutcome& outcome);
  void OnRepeatedOrder(std::uint32_t rank, const v1::RepeatedOrder& order, EventOutcome& outcome);

  // The job tells this detector directly of each way in which a process can end.
  FirstCause& first_cause() { return first_cause_; }

  // The first check of each tick: returns what is due about single ranks, such as their silence.
  std::vector<FindingDraft> CheckRanks(Time now);
  // The last check of each tick: looks at who waits for whom. Called only if nothing has stopped
  // the job, since a dead rank explains the waits that it causes.
  void CheckWaits(std::span<const std::unique_ptr<Group>> groups, const PeerTransfers& transfers,
                  Time now, EventOutcome& outcome);
  // Returns a finding that was being kept back until more ranks had been heard, if there is any.
  // Called when the job may be about to end.
  std::optional<FindingDraft> Flush(Time now);

  // `group` is about to be destroyed.
  void Forget(const Group& group);

  // Describes `set` for operators, with what the detectors know about it.
  v1::SetStatus StatusOf(const Group& group, const ParameterSet& set) const;
  // Adds the watched models of `group` to `status.sets`.
  void DescribeWatched(const Group& group, v1::JobStatus& status) const;

 private:
  struct PerGroup {
    StragglerDetector stragglers;
    WatchedGradients watched_gradients;
    ReplicaChecks replica_checks;
  };

  struct PerSet {
    std::uint64_t restores = 0;  // ParameterSet::restores() when these detectors began.
    MissingGradients missing_gradients;
    DriftDetector drift;
  };

  // The detectors of `set`. They are created on first use, and anew after each restore.
  PerSet& DetectorsOf(const ParameterSet& set);

  Roster& roster_;
  const v1::Settings& settings_;

  FirstCause first_cause_;
  SilenceDetector silence_;
  NonFiniteDetector non_finite_;
  DeadlockDetector deadlocks_;
  StallDetector stalls_;
  HangDetector hangs_;
  DeviceClaims devices_;
  RepeatedDataDetector repeated_data_;
  WatchedModels watched_;
  bool saw_data_parallel_ = false;

  std::map<const Group*, PerGroup> by_group_;
  // A queued step can keep a parameter set alive after its group has dropped it. So the keys are
  // weak, and each tick erases the entries whose parameter sets are gone.
  std::map<std::weak_ptr<const ParameterSet>, PerSet, std::owner_less<>> by_set_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_DETECTORS_H_
