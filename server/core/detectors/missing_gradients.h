// Keeps track of which parameters lacked gradients, on which ranks, and how often.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_MISSING_GRADIENTS_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_MISSING_GRADIENTS_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/module_names.h"
#include "gradsync/v1/admin.pb.h"
#include "server/core/base/finding_draft.h"
#include "server/core/state/rank.h"
#include "server/core/state/step_record.h"

namespace gradsync::server {

// The counts for one parameter set. Memory is a few counters for each parameter, and a bit for each
// parameter and member. A frozen parameter's gradient does not count as missing.
class MissingGradients {
 public:
  // Adds a step of the model with `parameters`. `differentiable` is their DifferentiableBitmap().
  // Returns whether a parameter lacked a gradient for the first time.
  bool Observe(const v1::Parameters& parameters, const std::string& differentiable,
               const SetStepRecord& step);

  // Fills in `status.missing_gradients`. `ranks` is by member.
  void Describe(const v1::Parameters& parameters, std::span<const std::uint32_t> ranks,
                v1::SetStatus& status) const;

 private:
  struct Counts {
    std::uint64_t missed = 0;      // Steps in which some active member had no gradient.
    std::uint64_t unused = 0;      // Those of them in which no active member had a gradient.
    std::uint64_t first_step = 0;  // The first and the last of the `missed` steps.
    std::uint64_t last_step = 0;
    std::uint64_t sent_as_zeros = 0;  // Counted once for each member and step.
    bool ever_used = false;
  };

  // Carries the counts over to a new list of parameters, matching them by name.
  void Redeclare(const v1::Parameters& before, const v1::Parameters& after);

  std::vector<Counts> counts_;            // By parameter. Empty until the first step.
  std::vector<std::string> ever_missed_;  // By member, a bitmap of parameters.
};

// Parameters whose gradients were missing on the same ranks, equally often.
struct MissingAlike {
  std::string how;  // Such as "on rank 1, in 3 of 4 steps (another rank always had one)".
  std::vector<std::string> parameters;
  std::uint64_t wasted_bytes = 0;
};
// Puts together the like entries of `set.missing_gradients`. Parameters that were never used come
// first, and then those that were missing most often.
std::vector<MissingAlike> ClusterMissingGradients(const v1::SetStatus& set);

// The modules of `set`, by which a list of its parameters can be shortened.
ModuleNames ModulesOf(const v1::SetStatus& set);

// The note that lists `set.missing_gradients`. It is recorded, but not printed by default.
FindingDraft MissingGradientNote(const v1::SetStatus& set, const Roster& roster);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_MISSING_GRADIENTS_H_
