// Finds the rank on which NaN or infinity came first.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_NON_FINITE_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_NON_FINITE_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "gradsync/v1/observation.pb.h"
#include "server/core/bulletin.h"
#include "server/core/clock_types.h"
#include "server/core/group.h"
#include "server/core/rank.h"

namespace gradsync::server {

// Averaging spreads a NaN to every rank by the next step, so only the earliest step is reported.
class NonFiniteDetector {
 public:
  // `seen` names at least one parameter.
  void Add(std::uint32_t rank, const Group& group, const v1::NonFinite& seen, Time now);

  // Returns a finding once the other ranks have had time to tell of the same step, or at once if
  // there is to be no more waiting.
  std::optional<Report> Check(const Roster& roster, Time now, bool wait = true);

 private:
  using Model = std::pair<const Group*, std::string>;
  struct Outbreak {
    Model model;
    std::uint64_t step;
    Time since;
    std::map<std::uint32_t, v1::NonFinite> by_rank;
  };

  std::optional<Outbreak> outbreak_;
  // The last step that the last outbreak is known to have spread to.
  std::optional<std::pair<Model, std::uint64_t>> spread_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_NON_FINITE_H_
