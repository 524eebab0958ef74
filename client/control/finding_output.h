// Where a finding goes in the one process of a job that has been chosen to show it.
#ifndef GRADSYNC_CLIENT_CONTROL_FINDING_OUTPUT_H_
#define GRADSYNC_CLIENT_CONTROL_FINDING_OUTPUT_H_

#include <string>

#include "absl/status/status.h"
#include "gradsync/v1/worker.pb.h"
#include "gradsync/worker.h"

namespace gradsync::internal {

// In one write, so that other processes' output cannot split it.
void PrintToStderr(const std::string& text);

// Creates the findings file, if there is to be one, so that a bad path shows before it is needed.
absl::Status CheckFindingsFile(const WorkerOptions& options);

// Prints the finding unless it is quiet, and appends it to the findings file.
void ShowFinding(const v1::Notice& notice, const WorkerOptions& options);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_CONTROL_FINDING_OUTPUT_H_
