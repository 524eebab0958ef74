// Helpers for building a finding: its culprits, and its lines of evidence.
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

// A finding without evidence or advice. `culprits` are the ranks that it blames, ascending.
v1::Finding NewFinding(v1::FindingKind kind, v1::Severity severity, std::string summary,
                       const Ranks& culprits, const Roster& roster);

// Adds a line that says what was seen on `ranks`. With no ranks, the line is about the job.
void AddEvidence(const Ranks& ranks, std::string observation, v1::Finding& finding);

// Collects one observation for each rank, and puts ranks with the same observation together. That
// keeps a finding short however large the job is.
class Tally {
 public:
  struct Entry {
    std::string observation;
    Ranks ranks;  // Ascending.
  };

  void Add(std::uint32_t rank, std::string observation);

  // The most common observation comes first. Ties go to the entry with the lowest rank.
  std::vector<Entry> Entries() const;

  // Adds the first few entries to the evidence of `finding`, and one line for all remaining ranks.
  void AddTo(v1::Finding& finding) const;

 private:
  std::map<std::string, Ranks> ranks_;
};

// The ranks that disagree with the largest entry, ascending. `entries` is from Tally::Entries().
Ranks OddRanks(const std::vector<Tally::Entry>& entries);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_FINDINGS_EVIDENCE_H_
