// Keeps track of the missing gradients of the models that one group of like ranks only watches.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_WATCHED_GRADIENTS_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_WATCHED_GRADIENTS_H_

#include <cstdint>
#include <list>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "gradsync/v1/admin.pb.h"
#include "gradsync/v1/watch.pb.h"
#include "server/core/base/finding_draft.h"
#include "server/core/detectors/missing_gradients.h"
#include "server/core/state/group.h"
#include "server/core/state/rank.h"
#include "server/core/state/watched_models.h"

namespace gradsync::server {

class WatchedGradients {
 public:
  // Adds a step. `records` is by member. A model counts only if every member's record names it.
  void Observe(std::span<const v1::BackwardRecord> records, const Group& group,
               const WatchedModels& declared, const Roster& roster,
               std::vector<FindingDraft>& findings);

  // Adds the last few models that have taken a step to `status.sets`.
  void Describe(const Group& group, v1::JobStatus& status) const;

 private:
  struct Model {
    v1::SetStatus Status(const Group& group) const;

    std::shared_ptr<const v1::WatchedModel> declaration;
    std::string differentiable;
    std::uint64_t steps = 0;
    MissingGradients missing = {};
  };

  Model& FindOrAdd(const std::shared_ptr<const v1::WatchedModel>& declaration);

  std::list<Model> models_;  // Oldest first.
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_WATCHED_GRADIENTS_H_
