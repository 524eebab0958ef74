// What a detector hands back: a finding, and how the job is to treat it.
#ifndef GRADSYNC_SERVER_CORE_BASE_FINDING_DRAFT_H_
#define GRADSYNC_SERVER_CORE_BASE_FINDING_DRAFT_H_

#include <string>

#include "gradsync/v1/finding.pb.h"

namespace gradsync::server {

// FindingLog::Admit() applies the job's policies to a draft, and decides whether to deliver it.
struct FindingDraft {
  v1::Finding finding;  // Its severity is the default, which a policy may replace.
  // Findings of one kind with the same key are repeats: they are counted, and shown as one. A
  // finding with an empty key is never a repeat.
  std::string fold_key = {};
  // If true, the job's policy for this kind of finding replaces the severity. If false, the policy
  // can only ignore the finding, and only if the finding does not stop the job.
  bool adjustable = true;
  // The finding is recorded but not printed, unless a policy changes its severity.
  bool quiet = false;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_BASE_FINDING_DRAFT_H_
