// Finds jobs that see less data than they seem to: ranks that train on the same batches, and epochs
// that all have the same order.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_REPEATED_DATA_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_REPEATED_DATA_H_

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "gradsync/v1/watch.pb.h"
#include "server/core/base/finding_draft.h"
#include "server/core/state/group.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// Warns of each of the two at most once in a job.
class RepeatedDataDetector {
 public:
  std::optional<FindingDraft> Add(std::uint32_t rank, const Group& group,
                                  const v1::BatchDigest& batches, const Roster& roster);
  std::optional<FindingDraft> Add(std::uint32_t rank, const v1::RepeatedOrder& order,
                                  const Roster& roster);

  // `group` is about to be destroyed.
  void Forget(const Group& group) { senders_.erase(&group); }

 private:
  // For each group, the ranks that have sent each digest, by `BatchDigest.first` and the digest.
  using Senders = std::map<std::pair<std::uint64_t, std::uint64_t>, std::set<std::uint32_t>>;

  std::map<const Group*, Senders> senders_;
  bool warned_of_batches_ = false;
  bool warned_of_order_ = false;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_REPEATED_DATA_H_
