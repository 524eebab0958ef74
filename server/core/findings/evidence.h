// The wording and the bookkeeping that all detectors share.
#ifndef GRADSYNC_SERVER_CORE_FINDINGS_EVIDENCE_H_
#define GRADSYNC_SERVER_CORE_FINDINGS_EVIDENCE_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "common/text.h"
#include "gradsync/v1/finding.pb.h"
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

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_FINDINGS_EVIDENCE_H_
