#include "server/core/detectors/rank_died.h"

#include <string>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "server/core/findings/descriptions.h"
#include "server/core/findings/evidence.h"

namespace gradsync::server {
namespace {

constexpr std::uint32_t kSigKill = 9;
constexpr std::uint32_t kSigTerm = 15;

const char* Advice(const Rank& rank) {
  if (!rank.exit) {
    return "See its own output, and the kernel's log on its "
           "host. Under `gradsync run`, this report names the signal or the exit code.";
  }
  switch (rank.exit->signal) {
    case 0:
      return "Its own output should say why.";
    case kSigKill:
      return "The kernel does this when memory runs out, and so do schedulers that enforce a "
             "limit. See the kernel's log (dmesg) on its host.";
    case kSigTerm:
      return "Something asked it to end: a person, a scheduler or its launcher.";
    default:
      return "See its own output. For a crash in native code, PYTHONFAULTHANDLER=1 prints a stack.";
  }
}

}  // namespace

v1::Finding RankDied(std::uint32_t rank, const Roster& roster, Time now) {
  const Rank& dead = roster[rank];
  v1::Finding finding =
      NewFinding(v1::FINDING_KIND_RANK_DIED, v1::SEVERITY_STOP,
                 absl::StrCat("rank ", rank, " ", dead.exit ? DescribeExit(*dead.exit) : "died",
                              dead.connected ? " after " + Count(dead.steps, "step")
                                             : " before it connected to the coordinator",
                              "."),
                 {rank}, roster);
  Tally seen;
  for (std::uint32_t other = 0; other < roster.size(); ++other) {
    if (other != rank) seen.Add(other, DescribeRank(roster[other], now));
  }
  seen.AddTo(finding);
  AddEvidence({rank}, DescribeRank(dead, now), finding);
  finding.set_advice(Advice(dead));
  return finding;
}

}  // namespace gradsync::server
