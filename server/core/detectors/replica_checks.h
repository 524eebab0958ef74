// Compares the `ReplicaCheck`s of one group's members. It finds replicas of a watched model that
// have drifted apart, and gradients that nothing averages.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_REPLICA_CHECKS_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_REPLICA_CHECKS_H_

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "gradsync/v1/watch.pb.h"
#include "server/core/base/finding_draft.h"
#include "server/core/detectors/replica_clusters.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// The checks of the same parameters form a *series*, and those of one series that have the same
// number form a *round*. A round is judged once every member has been heard.
class ReplicaChecks {
 public:
  // `check` must have been validated.
  void Add(std::uint32_t rank, const v1::ReplicaCheck& check, std::uint32_t group_size,
           const Roster& roster, std::vector<FindingDraft>& findings);

 private:
  struct Round {
    ReplicaClusters values;
    ReplicaClusters gradients;
    std::set<std::uint32_t> heard = {};
    std::string trained = {};       // Bitmap: not frozen on some member.
    std::string has_gradient = {};  // Bitmap: some member's gradient is not zero.
    bool may_be_split = false;
    std::set<std::uint64_t> moments = {};
  };

  // A fault is reported once, for the parameters that show it in two rounds in a row.
  struct Suspects {
    // Takes this round's bitmap. Returns the parameters to report now, which may be none.
    std::string Confirm(const std::string& now);

    std::string last_round;
    std::string reported;
  };

  struct Series {
    v1::Likeness likeness;
    std::string model;
    v1::Parameters parameters;
    std::map<std::uint64_t, Round> open = {};
    std::optional<std::uint64_t> last_agreed = {};
    bool differed_at_first = false;  // In round 0.
    // Bitmap: equal on all members in round 0, before the first update.
    std::string equal_at_first = {};
    Suspects trained = {};
    Suspects untrained = {};
    Suspects unaveraged = {};
  };

  Series& SeriesOf(const v1::ReplicaCheck& check);
  // One method for each likeness. `check` is the one that completed `round`.
  static void JudgeReplicas(Series& series, const Round& round, const v1::ReplicaCheck& check,
                            const Roster& roster, std::vector<FindingDraft>& findings);
  static void JudgeUnmanaged(Series& series, const Round& round, const v1::ReplicaCheck& check,
                             const Roster& roster, std::vector<FindingDraft>& findings);
  static void JudgeUnsynced(Series& series, const Round& round, const v1::ReplicaCheck& check,
                            const Roster& roster, std::vector<FindingDraft>& findings);

  std::list<Series> series_;  // The most recently used comes last.
};

// The stop for an update that would leave out gradients which a framework has yet to reduce.
FindingDraft UnreducedUpdateStop(std::uint32_t rank, const v1::UnreducedUpdate& update,
                                 const Roster& roster);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_REPLICA_CHECKS_H_
