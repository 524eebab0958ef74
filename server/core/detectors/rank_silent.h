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

// Silence of this length is warned of.
inline constexpr Duration kSilenceWarning = std::chrono::seconds(5);
// The streams of a job whose processes have all been silent for this long are closed.
inline constexpr Duration kSilenceLimit = std::chrono::seconds(60);

// The finding that stops a job for the silence of `ranks`, which are ascending.
v1::Finding SilenceStop(const Ranks& ranks, const Roster& roster, Time now);

// Silence does not stop a job by itself. A rank that is frozen or
// cut off may come back, so its job goes on until another rank has waited for its whole timeout.
// StallDetector handles that case.
class SilenceDetector {
 public:
  // Returns a warning about the ranks whose present silence has not been warned of.
  // O(ranks).
  std::optional<FindingDraft> Check(const Roster& roster, const v1::Settings& settings, Time now);

 private:
  std::set<std::uint32_t> warned_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_RANK_SILENT_H_
