#ifndef GRADSYNC_CLIENT_ENVIRONMENT_H_
#define GRADSYNC_CLIENT_ENVIRONMENT_H_

#include <chrono>

#include "absl/status/statusor.h"

namespace gradsync::internal {

// Reads a positive duration such as "30", "30s" or "5m"; `fallback` if the variable is unset.
absl::StatusOr<std::chrono::milliseconds> DurationFromEnvironment(
    const char* variable, std::chrono::milliseconds fallback);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_ENVIRONMENT_H_
