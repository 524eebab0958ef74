#include "server/core/detectors/repeated_data.h"

#include "absl/strings/str_cat.h"
#include "common/protocol.h"
#include "common/rank_text.h"
#include "server/core/findings/descriptions.h"
#include "server/core/findings/evidence.h"

namespace gradsync::server {
namespace {

// In a healthy job no two digests are equal. The oldest are dropped, however many members there
// are.
constexpr std::size_t kBatchDigestsKept = 64;

}  // namespace

std::optional<FindingDraft> RepeatedDataDetector::Add(std::uint32_t rank, const Group& group,
                                                      const v1::BatchDigest& batches,
                                                      const Roster& roster) {
  if (warned_of_batches_ || group.size() == 1) return std::nullopt;
  Senders& senders = senders_[&group];
  if (senders.size() > kBatchDigestsKept) senders.erase(senders.begin());
  std::set<std::uint32_t>& alike = senders[{batches.first(), batches.digest()}];
  alike.insert(rank);
  if (alike.size() < group.size()) return std::nullopt;

  warned_of_batches_ = true;
  const Ranks ranks(alike.begin(), alike.end());
  v1::Finding finding = NewFinding(
      v1::FINDING_KIND_REPEATED_DATA, v1::SEVERITY_WARNING,
      absl::StrCat(ranks.size() == roster.size() ? "all ranks" : NameRanks(ranks),
                   " train on the same batches, so together they see no more data than one."),
      {}, roster);
  AddEvidence(
      ranks,
      absl::StrCat("gave ", Quote(Clip(batches.model(), kMaxNameBytes)), " the same inputs in ",
                   Count(batches.count(), "training forward"), " in a row"),
      finding);
  finding.set_advice(
      "Give each rank its own share of the data, for example with a DistributedSampler. A dataset "
      "that streams or draws its samples needs the rank in its split or its seed.");
  return FindingDraft{std::move(finding)};
}

std::optional<FindingDraft> RepeatedDataDetector::Add(std::uint32_t rank,
                                                      const v1::RepeatedOrder& order,
                                                      const Roster& roster) {
  if (std::exchange(warned_of_order_, true)) return std::nullopt;
  v1::Finding finding = NewFinding(
      v1::FINDING_KIND_REPEATED_DATA, v1::SEVERITY_WARNING,
      "a DistributedSampler with shuffle=True gives the same order in every epoch.", {}, roster);
  AddEvidence(
      {rank},
      DescribeCall("is training on a second pass of a sampler whose set_epoch was never called",
                   Clip(order.call_site(), kMaxNameBytes)),
      finding);
  finding.set_advice("Call sampler.set_epoch(epoch) before each epoch.");
  return FindingDraft{std::move(finding)};
}

}  // namespace gradsync::server
