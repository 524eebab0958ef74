// Finds ranks whose parameters have ceased to be equal.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_REPLICA_DRIFT_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_REPLICA_DRIFT_H_

#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "gradsync/v1/observation.pb.h"
#include "server/core/bulletin.h"
#include "server/core/rank.h"

namespace gradsync::server {

class ParameterSet;

// Compares the fingerprints of one declaration of a set, a round at a time. It keeps a few of them
// at most, however many members there are.
class DriftDetector {
 public:
  // Ignores a fingerprint that is late, or does not fit the set.
  void Add(std::uint32_t rank, const v1::Fingerprint& fingerprint, std::uint32_t group_size,
           const ParameterSet& set, const Roster& roster, std::vector<Report>& reports);

  // Ends a round from which some members have abstained.
  void OnStep(const ParameterSet& set, const Roster& roster, std::vector<Report>& reports);

 private:
  // Ranks that agree.
  struct Camp {
    v1::Fingerprint fingerprint;
    std::vector<std::uint32_t> ranks;
  };

  void EndRound(const ParameterSet& set, const Roster& roster, std::vector<Report>& reports);
  Report Drift(const ParameterSet& set, const Roster& roster) const;

  std::optional<std::uint64_t> round_;  // The `steps` of the latest one, ended or not.
  std::vector<Camp> camps_;
  std::set<std::uint32_t> heard_;
  int rounds_differing_ = 0;
  std::optional<std::uint64_t> last_agreed_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_REPLICA_DRIFT_H_
