// Finds the rank on which NaN or infinity came first, and stops a job whose optimizer it reaches.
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
  // Both messages are valid.
  void Add(std::uint32_t rank, const Group& group, const v1::NonFinite& seen, Time now);
  void AddUpdate(std::uint32_t rank, const Group& group, const v1::NonFiniteUpdate& update,
                 Time now);

  // Returns a finding once the other ranks have had time to tell of the same step, or at once if
  // there is to be no more waiting.
  std::optional<FindingDraft> Check(const Roster& roster, Time now, bool wait = true);

  // The ranks whose own gradients were not finite in one step of one model.
  struct NonFiniteStep {
    std::pair<const Group*, std::string> model;  // The group is only ever compared.
    std::uint32_t members;
    std::uint64_t step;
    Time since;
    std::map<std::uint32_t, v1::NonFinite> by_rank;
  };

 private:
  using Model = std::pair<const Group*, std::string>;
  // The earliest update that ranks have told of, with the worst of their outcomes.
  struct Update {
    Model model;
    std::uint32_t rank;
    v1::NonFiniteUpdate message;
    Time since;
  };

  void Remember(std::uint32_t rank, const NonFiniteStep& blank, const v1::NonFinite& seen);
  v1::Finding UpdateStop(const Update& update, const Roster& roster) const;

  std::optional<NonFiniteStep> unreported_;  // Yet to be warned of.
  // The last step that the last outbreak is known to have spread to.
  std::optional<std::pair<Model, std::uint64_t>> spread_;
  std::deque<NonFiniteStep> recent_;  // Quiet ones too.
  std::optional<Update> update_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_NON_FINITE_H_
