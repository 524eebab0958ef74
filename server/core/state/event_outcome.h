// What matching and the detectors produce during one event. Job::Deliver() turns it into Effects.
#ifndef GRADSYNC_SERVER_CORE_STATE_EVENT_OUTCOME_H_
#define GRADSYNC_SERVER_CORE_STATE_EVENT_OUTCOME_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "gradsync/v1/finding.pb.h"
#include "server/core/base/finding_draft.h"

namespace gradsync::server {

class Group;

// A message that was found to be malformed, perhaps only after later ones had come.
struct Malformation {
  std::uint32_t rank;
  absl::Status problem;
};

struct EventOutcome {
  std::vector<FindingDraft> findings;
  std::optional<Malformation> malformed;
  // A reason to stop that no policy can lift. If FirstCause can name a rank that failed earlier,
  // its finding is published instead.
  std::optional<v1::Finding> stop;
  // A group whose members wait for an operation that can never complete, because another member has
  // left the job. May be null.
  const Group* group_missing_member = nullptr;
  std::vector<std::uint32_t> stack_requests;  // The ranks to ask for their stacks.
  bool stacks_are_samples = false;            // The value for `StackRequest.sample`.
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_EVENT_OUTCOME_H_
