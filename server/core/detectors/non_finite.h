// Finds the rank on which NaN or infinity first appeared, and stops a job when such a gradient
// reaches an optimizer.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_NON_FINITE_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_NON_FINITE_H_

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "gradsync/v1/observation.pb.h"
#include "server/core/base/clock_types.h"
#include "server/core/base/finding_draft.h"
#include "server/core/state/group.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// Averaging spreads a NaN to every rank by the next step, so only the earliest step is reported.
class NonFiniteDetector {
 public:
  // Add a rank's validated message: that its own gradients were not finite, or that such a gradient
  // reached its optimizer.
  void Add(std::uint32_t rank, const Group& group, const v1::NonFinite& seen, Time now);
  void AddUpdate(std::uint32_t rank, const Group& group, const v1::NonFiniteUpdate& update,
                 Time now);

  // Returns a finding, if there is any, once the other ranks have had time to report the same step.
  // If `wait` is false, returns the finding at once.
  std::optional<FindingDraft> Check(const Roster& roster, Time now, bool wait = true);

  // The ranks whose own gradients were not finite in one step of one model.
  struct NonFiniteStep {
    // The group and the model's name. The pointer is only compared, so it may outlive the group.
    std::pair<const Group*, std::string> model;
    std::uint32_t members;  // The size of the group.
    std::uint64_t step;
    Time since;  // When the first rank reported.
    std::map<std::uint32_t, v1::NonFinite> by_rank;
  };

 private:
  using Model = std::pair<const Group*, std::string>;
  // The earliest step at which a rank's optimizer was reached, with the worst outcome on any rank.
  struct Update {
    Model model;
    std::uint32_t rank;
    v1::NonFiniteUpdate message;
    Time since;
  };

  // Adds `seen` to `recent_`. `blank` is the entry to create if its step is new.
  void Remember(std::uint32_t rank, const NonFiniteStep& blank, const v1::NonFinite& seen);
  v1::Finding UpdateStop(const Update& update, const Roster& roster) const;

  std::optional<NonFiniteStep> unreported_;  // The earliest step that is yet to be warned of.
  // The last of the consecutive steps that the latest NaN is known to have spread to. A NaN in the
  // step after that is no new finding.
  std::optional<std::pair<Model, std::uint64_t>> spread_;
  // The last few steps, including those too routine to warn of. A stop looks up its origin here.
  std::deque<NonFiniteStep> recent_;
  std::optional<Update> update_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_NON_FINITE_H_
