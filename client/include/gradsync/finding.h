// What gradsync has found wrong with a job.
#ifndef GRADSYNC_FINDING_H_
#define GRADSYNC_FINDING_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "gradsync/export.h"

namespace gradsync {

// One diagnosis. docs/findings.md explains each kind.
struct Finding {
  std::string kind;        // Such as "rank-died".
  std::string severity;    // "note", "warning", or "error" if it stops the job.
  std::string summary;     // The first sentence of the report.
  std::vector<int> ranks;  // The ranks that the finding singles out.
  std::vector<std::string> parameters;
  std::string text;  // The full report.
  // The weights or the optimizer's state are, or may be, unfit to train on from.
  bool spoils_weights = false;
  std::string job;         // The job's name.
  std::uint64_t step = 0;  // How many steps the job had taken when this was found.
};

// The finding behind `status`, if that is why a call failed.
GRADSYNC_EXPORT std::optional<Finding> FindingOf(const absl::Status& status);

}  // namespace gradsync

#endif  // GRADSYNC_FINDING_H_
