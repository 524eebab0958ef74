#ifndef GRADSYNC_FINDING_H_
#define GRADSYNC_FINDING_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace gradsync {

// Why the coordinator stopped a job. The status's message is the full report.
struct Finding {
  std::string kind;  // Such as "rank-died".
  std::string summary;
  std::vector<int> ranks;  // Those that it singles out.
  std::vector<std::string> parameters;
};

// The finding behind `status`, if that is why a call failed.
std::optional<Finding> FindingOf(const absl::Status& status);

}  // namespace gradsync

#endif  // GRADSYNC_FINDING_H_
