#include "server/core/detectors/bypass.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/rank_set.h"
#include "common/text.h"

namespace gradsync::server {

v1::Finding BypassNote(const std::string& set, Ranks ranks, bool synchronised,
                       const Roster& roster) {
  std::ranges::sort(ranks);
  const std::string outcome =
      synchronised ? " on every rank, and its gradients were averaged."
                   : absl::StrCat(" on ", NameRanks(ranks), ", and its gradients stayed local.");
  v1::Finding finding = NewFinding(v1::FINDING_KIND_BYPASS, v1::SEVERITY_NOTE,
                                   absl::StrCat("a backward reached ", Quote(set), outcome),
                                   synchronised ? Ranks() : ranks, roster);
  AddEvidence(ranks, "the backward did not come through the wrapper's forward", finding);
  finding.set_advice(synchronised
                         ? "Stock DDP would have kept them local. Use no_sync() if that was meant."
                         : "Not every rank did the same, so nothing was averaged, as under stock "
                           "DDP. Call the wrapper, not its module, if this was meant to train.");
  return finding;
}

v1::Finding DataParallelWarning(std::uint32_t rank, const std::string& call_site,
                                const Roster& roster) {
  v1::Finding finding =
      NewFinding(v1::FINDING_KIND_BYPASS, v1::SEVERITY_WARNING,
                 absl::StrCat("nn.DataParallel does not synchronise ranks, and this job has ",
                              roster.size(), "."),
                 {}, roster);
  AddEvidence({rank}, DescribeCall("made an nn.DataParallel", call_site), finding);
  finding.set_advice(
      "Each rank that trains through it learns a model of its own. Use DistributedDataParallel.");
  return finding;
}

}  // namespace gradsync::server
