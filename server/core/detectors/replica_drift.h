// Finds ranks whose parameters have ceased to be equal, and judges whether that ruins the job.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_REPLICA_DRIFT_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_REPLICA_DRIFT_H_

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/v1/observation.pb.h"
#include "server/core/base/finding_draft.h"
#include "server/core/detectors/replica_clusters.h"
#include "server/core/state/parameter_set.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// Compares the fingerprints of one declaration of a set. Those taken after the same number of
// steps form a *round*. Parameters that are frozen or have never had a gradient are compared apart
// from the trained ones, because a correct script may keep each rank's own statistics in them.
class DriftDetector {
 public:
  // Ignores a fingerprint that is late, or does not fit the set.
  void Add(std::uint32_t rank, const v1::Fingerprint& fingerprint, std::uint32_t group_size,
           const ParameterSet& set, const Roster& roster, std::vector<FindingDraft>& findings);

  // `used` is the verdict's bitmap. Ends a round from which some members have abstained.
  void OnStep(const std::string& used, const ParameterSet& set, const Roster& roster,
              std::vector<FindingDraft>& findings);

 private:
  struct Round {
    ReplicaClusters trained;
    ReplicaClusters untrained;
    std::set<std::uint32_t> heard;
  };
  // How often a rank has applied gradients that were not averaged.
  struct LocalUpdates {
    std::uint64_t unsynced = 0;
    std::uint64_t bypassed = 0;
    std::string bypass_site;
    // Which kinds it has made since the replicas last agreed.
    bool has_new_unsynced = false;
    bool has_new_bypassed = false;
  };

  void NoteLocalUpdates(std::uint32_t rank, const v1::Fingerprint& fingerprint);
  void AddBetweenSteps(std::uint32_t rank, const v1::Fingerprint& fingerprint,
                       const ParameterSet& set, const Roster& roster,
                       std::vector<FindingDraft>& findings);
  void EndRound(const ParameterSet& set, const Roster& roster, std::vector<FindingDraft>& findings);
  // Returns false, and reports nothing, if no rank has made a new bypassed update.
  bool ReportBypass(const ReplicaClusters& replicas, const ParameterSet& set, const Roster& roster,
                    std::vector<FindingDraft>& findings);
  v1::Finding Drift(const ReplicaClusters& replicas, const ParameterSet& set,
                    const Roster& roster) const;
  FindingDraft TrainedDrift(const ReplicaClusters& replicas, const ParameterSet& set,
                            const Roster& roster) const;

  std::optional<std::string> ever_used_;      // A bitmap, from the first step on.
  std::optional<std::uint64_t> round_steps_;  // Of the latest round, ended or not.
  std::optional<Round> round_;
  int trained_rounds_differing_ = 0;
  int untrained_rounds_differing_ = 0;
  std::optional<std::uint64_t> last_agreed_;

  std::map<std::uint32_t, LocalUpdates> local_updates_;  // Of the ranks that have made any.
  // By `bypassed_updates` and `steps`. Nothing keeps ranks in step there, so several stay open.
  std::map<std::pair<std::uint64_t, std::uint64_t>, ReplicaClusters> between_steps_;
  bool reported_bypass_ = false;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_REPLICA_DRIFT_H_
