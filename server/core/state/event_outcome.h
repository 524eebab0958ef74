// What came of one event in a job's groups.
#ifndef GRADSYNC_SERVER_CORE_STATE_EVENT_OUTCOME_H_
#define GRADSYNC_SERVER_CORE_STATE_EVENT_OUTCOME_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "gradsync/v1/finding.pb.h"
#include "gradsync/v1/operation.pb.h"
#include "server/core/base/finding_draft.h"

namespace gradsync::server {

class Group;

// An answer, without its `request`, is shared by all who get it.
struct Delivery {
  std::uint32_t rank;
  std::uint64_t request;
  std::shared_ptr<const v1::Answer> answer;
};

struct EventOutcome {
  // Published before the answers, which are withheld if one of these stops the job.
  std::vector<FindingDraft> findings;
  std::vector<Delivery> answers;
  // A reason to stop that no policy can lift, though an earlier cause takes its place.
  std::optional<v1::Finding> stop;
  // A group whose members wait for an operation that one who has left never gave.
  const Group* group_missing_member = nullptr;
  std::vector<std::uint32_t> stack_requests;  // Ranks.
  bool stacks_are_samples = false;            // As in `StackRequest`.
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_EVENT_OUTCOME_H_
