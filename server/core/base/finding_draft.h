// What a detector hands back: a finding, and how the job is to treat it.
#ifndef GRADSYNC_SERVER_CORE_BASE_FINDING_DRAFT_H_
#define GRADSYNC_SERVER_CORE_BASE_FINDING_DRAFT_H_

#include <string>

#include "gradsync/v1/finding.pb.h"

namespace gradsync::server {

// A detector's finding, with the severity that it has by default.
struct FindingDraft {
  v1::Finding finding;
  // Findings of one kind are repeats if they have the same key. Empty: never a repeat.
  std::string fold_key = {};
  // The job's policy for the kind replaces the severity. Otherwise it can only drop a finding that
  // does not stop the job.
  bool adjustable = true;
  bool quiet = false;  // As a note, it is not printed.
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_BASE_FINDING_DRAFT_H_
