// Finds ranks whose heartbeats have stopped.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_RANK_SILENT_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_RANK_SILENT_H_

#include <chrono>
#include <cstdint>
#include <optional>
#include <set>

#include "gradsync/v1/finding.pb.h"
#include "server/core/base/clock_types.h"
#include "server/core/base/finding_draft.h"
#include "server/core/findings/evidence.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

inline constexpr Duration kSilenceWarning = std::chrono::seconds(5);
// For a rank whose stream has broken, which a frozen process's does not.
inline constexpr Duration kSilenceLimit = std::chrono::seconds(60);

// The finding that stops a job for the silence of `ranks`, which are ascending.
v1::Finding SilenceStop(const Ranks& ranks, const Roster& roster, Time now);

// Silence alone stops a job only if the rank's stream has broken too. A rank that is frozen or cut
// off may come back, so the stall detector stops the job once another has waited for its timeout.
class SilenceDetector {
 public:
  // Returns a stop, or a warning about ranks that have had none in this silence. O(ranks).
  std::optional<FindingDraft> Check(const Roster& roster, const v1::Settings& settings, Time now);

 private:
  std::set<std::uint32_t> warned_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_RANK_SILENT_H_
