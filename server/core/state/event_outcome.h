// What matching and the detectors produce during one event. Job::Deliver() turns it into Effects.
#ifndef GRADSYNC_SERVER_CORE_STATE_EVENT_OUTCOME_H_
#define GRADSYNC_SERVER_CORE_STATE_EVENT_OUTCOME_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "gradsync/v1/finding.pb.h"
#include "gradsync/v1/worker.pb.h"
#include "server/core/base/finding_draft.h"

namespace gradsync::server {

class Group;

// An answer for one rank. All members share `answer`, so the rank's own `request` is kept beside
// it.
struct Delivery {
  std::uint32_t rank;
  std::uint64_t request;
  std::shared_ptr<const v1::Answer> answer;
};

using MarksByRank = std::vector<std::pair<std::uint32_t, v1::GroupMark>>;

struct EventOutcome {
  // Published before the answers. If a finding stops the job, the answers are not sent.
  std::vector<FindingDraft> findings;
  std::vector<Delivery> answers;
  MarksByRank marks;  // The replies to `AwaitMatch`. A stop holds them back, like the answers.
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
