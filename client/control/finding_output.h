// Prints findings and appends them to the findings file. The coordinator chooses one process of the
// job to do this for each finding; see `Notice.print`.
#ifndef GRADSYNC_CLIENT_CONTROL_FINDING_OUTPUT_H_
#define GRADSYNC_CLIENT_CONTROL_FINDING_OUTPUT_H_

#include <string>

#include "absl/status/status.h"
#include "gradsync/v1/worker.pb.h"
#include "gradsync/worker.h"

namespace gradsync::internal {

// Writes `text` in a single call, so that the output of other processes cannot split it.
void PrintToStderr(const std::string& text);

// Creates the findings file, if `options` name one, so that a bad path is reported at start-up and
// not when the first finding arrives.
absl::Status CheckFindingsFile(const WorkerOptions& options);

// Prints the notice's finding unless the notice is quiet, and appends the finding to the findings
// file, if there is one, as a line of JSON.
void ShowFinding(const v1::Notice& notice, const WorkerOptions& options);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_CONTROL_FINDING_OUTPUT_H_
