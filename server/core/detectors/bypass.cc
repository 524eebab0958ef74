#include "server/core/detectors/bypass.h"

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "server/core/findings/descriptions.h"
#include "server/core/findings/evidence.h"

namespace gradsync::server {

v1::Finding BypassStop(const std::string& set, const std::map<std::uint32_t, std::string>& sites,
                       const Roster& roster) {
  Ranks ranks;
  Tally seen;
  for (const auto& [rank, site] : sites) {
    ranks.push_back(rank);
    seen.Add(rank, DescribeCall("applied the gradients of a backward that did not come through the "
                                "wrapper's forward",
                                site));
  }
  v1::Finding finding =
      NewFinding(v1::FINDING_KIND_BYPASS, v1::SEVERITY_STOP,
                 absl::StrCat("the replicas of ", Quote(set),
                              " differ, after training that bypassed the wrapper."),
                 ranks, roster);
  finding.set_spoils_weights(true);
  seen.AddTo(finding);
  finding.set_advice(
      "Such gradients stay local, as under DDP. To have them averaged, call the wrapper and not "
      "its module, or give --bypass average (GRADSYNC_BYPASS=average). If the replicas are meant "
      "to differ, give --on-finding bypass=ignore (GRADSYNC_ON_FINDING).");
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
