#ifndef GRADSYNC_FINDING_H_
#define GRADSYNC_FINDING_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "gradsync/export.h"

namespace gradsync {

// A diagnosis of the coordinator's.
struct Finding {
  std::string kind;      // Such as "rank-died".
  std::string severity;  // "note", "warning", or "error" if it stops the job.
  std::string summary;
  std::vector<int> ranks;  // Those that it singles out.
  std::vector<std::string> parameters;
  std::string text;  // The full report.
};

// The finding behind `status`, if that is why a call failed.
GRADSYNC_EXPORT std::optional<Finding> FindingOf(const absl::Status& status);

}  // namespace gradsync

#endif  // GRADSYNC_FINDING_H_
