#include "server/core/findings/evidence.h"

#include <algorithm>
#include <cstddef>
#include <utility>

namespace gradsync::server {
namespace {

constexpr std::size_t kMaxTallyLines = 8;

}  // namespace

v1::Finding NewFinding(v1::FindingKind kind, v1::Severity severity, std::string summary,
                       const Ranks& culprits, const Roster& roster) {
  v1::Finding finding;
  finding.set_kind(kind);
  finding.set_severity(severity);
  finding.set_summary(std::move(summary));
  for (const std::uint32_t rank : culprits) *finding.add_culprits() = roster[rank].process;
  return finding;
}

void AddEvidence(const Ranks& ranks, std::string observation, v1::Finding& finding) {
  v1::Evidence& evidence = *finding.add_evidence();
  evidence.mutable_ranks()->Add(ranks.begin(), ranks.end());
  evidence.set_observation(std::move(observation));
}

void Tally::Add(std::uint32_t rank, std::string observation) {
  ranks_[std::move(observation)].push_back(rank);
}

std::vector<Tally::Entry> Tally::Entries() const {
  std::vector<Entry> entries;
  entries.reserve(ranks_.size());
  for (const auto& [observation, ranks] : ranks_) {
    entries.push_back({observation, ranks});
    std::ranges::sort(entries.back().ranks);
  }
  std::ranges::sort(entries, [](const Entry& a, const Entry& b) {
    return a.ranks.size() != b.ranks.size() ? a.ranks.size() > b.ranks.size() : a.ranks < b.ranks;
  });
  return entries;
}

void Tally::AddTo(v1::Finding& finding) const {
  const std::vector<Entry> entries = Entries();
  Ranks rest;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (i < kMaxTallyLines) {
      AddEvidence(entries[i].ranks, entries[i].observation, finding);
    } else {
      rest.insert(rest.end(), entries[i].ranks.begin(), entries[i].ranks.end());
    }
  }
  std::ranges::sort(rest);
  if (!rest.empty()) AddEvidence(rest, "not shown", finding);
}

Ranks OddRanks(const std::vector<Tally::Entry>& entries) {
  Ranks odd;
  for (std::size_t i = 1; i < entries.size(); ++i) {
    odd.insert(odd.end(), entries[i].ranks.begin(), entries[i].ranks.end());
  }
  std::ranges::sort(odd);
  return odd;
}

}  // namespace gradsync::server
