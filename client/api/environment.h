// Reads a rank's settings from GRADSYNC_ environment variables. Python ranks use these readers too.
#ifndef GRADSYNC_CLIENT_API_ENVIRONMENT_H_
#define GRADSYNC_CLIENT_API_ENVIRONMENT_H_

#include <chrono>

#include "absl/status/statusor.h"
#include "gradsync/worker.h"

namespace gradsync::internal {

// Reads a positive duration such as "30", "30s" or "5m"; `fallback` if the variable is unset.
absl::StatusOr<std::chrono::milliseconds> DurationFromEnvironment(
    const char* variable, std::chrono::milliseconds fallback);

// Reads the variables that say how a job is to be run and diagnosed, rather than who is in it.
// Fails with INVALID_ARGUMENT for a bad value, or for a name that looks like a mistyped setting.
absl::Status ReadSettings(WorkerOptions& options);

// Sets the token, the job's secret and the files for TLS.
absl::Status ReadCredentials(WorkerOptions& options);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_API_ENVIRONMENT_H_
