// The wording and the bookkeeping that all detectors share.
#ifndef GRADSYNC_SERVER_CORE_FINDINGS_EVIDENCE_H_
#define GRADSYNC_SERVER_CORE_FINDINGS_EVIDENCE_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/text.h"
#include "gradsync/v1/finding.pb.h"
#include "server/core/base/clock_types.h"
#include "server/core/state/group.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

using Ranks = std::vector<std::uint32_t>;

// A finding that singles out `culprits`, which are ascending.
v1::Finding NewFinding(v1::FindingKind kind, v1::Severity severity, std::string summary,
                       const Ranks& culprits, const Roster& roster);

void AddEvidence(const Ranks& ranks, std::string observation, v1::Finding& finding);

// Groups ranks by what was seen on them.
class Tally {
 public:
  struct Entry {
    std::string observation;
    Ranks ranks;  // Ascending.
  };

  void Add(std::uint32_t rank, std::string observation);

  // The most common first; of equally common ones, that of the lowest rank.
  std::vector<Entry> Entries() const;

  // Adds the first few entries to `finding`, and counts the rest.
  void AddTo(v1::Finding& finding) const;

 private:
  std::map<std::string, Ranks> ranks_;
};

// The ranks outside the first of `entries`, ascending.
Ranks OddRanks(const std::vector<Tally::Entry>& entries);

// Such as " in group \"1\""; empty for the default group, "world", and for one with no name.
std::string InGroup(const Group& group);

// Such as "all_reduce of float32 [8] (train.py:88 in main)".
std::string DescribeCall(const std::string& description, const std::string& call_site);

// Such as "all-reduce (sum) of float32 [8]", then InGroup().
std::string DescribeOperation(const PendingOperation& pending, const Group& group);

// For a rank with a `transport_error`. Completes "rank 3: ...".
std::string DescribeTransportFailure(const Rank& rank);

// What a rank is doing or waiting for, or how it ended. Completes "rank 3: ...".
std::string DescribeRank(const Rank& rank, Time now);

// Whether any of `ranks` has sent a stack, and each that has is waiting for a DataLoader.
bool AllWaitForDataLoaders(const Ranks& ranks, const Roster& roster);

// The advice that comes with the framework's collective at the head of a member's queue, if any.
std::optional<std::string> AdviceOfHeads(const Group& group);

// Such as "was killed by SIGKILL (signal 9)" or "exited with code 1".
std::string DescribeExit(const Exit& exit);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_FINDINGS_EVIDENCE_H_
