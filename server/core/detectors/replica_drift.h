// Finds ranks whose parameters are no longer equal, and judges whether that ruins the job.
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

// Compares the members' fingerprints of one parameter set, for as long as its list of parameters
// stays the same. The fingerprints taken after the same number of steps form a *round*, and drift
// is reported when two rounds in a row differ.
//
// Parameters that are frozen or have never had a gradient are compared separately from the trained
// parameters, because a correct script may keep each rank's own statistics in them.
class DriftDetector {
 public:
  // Ignores a fingerprint whose round has ended, or whose length does not fit `set`.
  void Add(std::uint32_t rank, const v1::Fingerprint& fingerprint, std::uint32_t group_size,
           const ParameterSet& set, const Roster& roster, std::vector<FindingDraft>& findings);

  // Notes the parameters that a step `used`, as a bitmap. Ends a round that has waited too many
  // steps for some members' fingerprints.
  void OnStep(const std::string& used, const ParameterSet& set, const Roster& roster,
              std::vector<FindingDraft>& findings);

 private:
  struct Round {
    ReplicaClusters trained;
    ReplicaClusters untrained;
    std::set<std::uint32_t> heard;  // The ranks whose fingerprints are in.
  };
  // How often a rank has applied gradients that were not averaged, because they were computed under
  // no_sync or bypassed the wrapper.
  struct LocalUpdates {
    std::uint64_t unsynced = 0;
    std::uint64_t bypassed = 0;
    std::string bypass_site;
    // Whether each count has grown since the replicas last agreed.
    bool has_new_unsynced = false;
    bool has_new_bypassed = false;
  };

  void NoteLocalUpdates(std::uint32_t rank, const v1::Fingerprint& fingerprint);
  void AddBetweenSteps(std::uint32_t rank, const v1::Fingerprint& fingerprint,
                       const ParameterSet& set, const Roster& roster,
                       std::vector<FindingDraft>& findings);
  void EndRound(const ParameterSet& set, const Roster& roster, std::vector<FindingDraft>& findings);
  // Returns whether updates that bypassed the wrapper explain why `replicas` differ. Reports that
  // once, until the replicas agree again.
  bool ReportBypass(const ReplicaClusters& replicas, const ParameterSet& set, const Roster& roster,
                    std::vector<FindingDraft>& findings);
  v1::Finding Drift(const ReplicaClusters& replicas, const ParameterSet& set,
                    const Roster& roster) const;
  FindingDraft TrainedDrift(const ReplicaClusters& replicas, const ParameterSet& set,
                            const Roster& roster) const;

  // A bitmap of the parameters that have had a gradient. Absent before the first step.
  std::optional<std::string> ever_used_;
  std::optional<std::uint64_t> round_steps_;  // The step count of the latest round, ended or not.
  std::optional<Round> round_;
  int trained_rounds_differing_ = 0;
  int untrained_rounds_differing_ = 0;
  std::optional<std::uint64_t> last_agreed_;  // The step count of the last round without drift.

  // By rank, for the ranks that have made any.
  std::map<std::uint32_t, LocalUpdates> local_updates_;
  // The fingerprints taken between steps, by their `bypassed_updates` and `steps`. Nothing
  // synchronises the ranks between steps, so several comparisons stay open at once.
  std::map<std::pair<std::uint64_t, std::uint64_t>, ReplicaClusters> between_steps_;
  bool reported_bypass_ = false;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_REPLICA_DRIFT_H_
