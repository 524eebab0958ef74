#include "server/core/detectors/rank_silent.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "common/rank_set.h"

namespace gradsync::server {
namespace {

constexpr const char* kAdvice =
    "The process is frozen (stopped, swapping, or under a debugger), or its host is down or cut "
    "off.";

// However short the timeout, a healthy rank is quiet between heartbeats.
Duration LimitOf(const Rank& rank) {
  return std::clamp(rank.timeout, kMissedHeartbeats, kSilenceLimit);
}

v1::Finding Silence(v1::Severity severity, const Ranks& ranks, const Roster& roster, Time now) {
  Duration longest{};
  Tally seen;
  for (const std::uint32_t rank : ranks) {
    longest = std::max(longest, now - roster[rank].last_heard);
    seen.Add(rank, DescribeRank(roster[rank], now));
  }
  v1::Finding finding =
      NewFinding(v1::FINDING_KIND_RANK_SILENT, severity,
                 absl::StrCat(NameRanks(ranks), ranks.size() == 1 ? " has" : " have",
                              " sent no heartbeat for ", DescribeDuration(longest), "."),
                 ranks, roster);
  Tally others;
  for (std::uint32_t rank = 0; rank < roster.size(); ++rank) {
    if (!std::ranges::binary_search(ranks, rank)) others.Add(rank, DescribeRank(roster[rank], now));
  }
  others.AddTo(finding);
  seen.AddTo(finding);
  finding.set_advice(kAdvice);
  return finding;
}

}  // namespace

v1::Finding SilenceStop(const Ranks& ranks, const Roster& roster, Time now) {
  return Silence(v1::SEVERITY_STOP, ranks, roster, now);
}

std::optional<v1::Finding> SilenceDetector::Check(const Roster& roster, Time now) {
  // Ranks that fell silent together last spoke up to a heartbeat apart. They share one finding.
  Ranks quiet;
  Ranks unreported;
  bool stop = false;
  std::optional<Duration> time_left;
  for (std::uint32_t index = 0; index < roster.size(); ++index) {
    const Rank& rank = roster[index];
    if (!rank.QuietFor(kMissedHeartbeats, now)) continue;
    quiet.push_back(index);
    stop |= rank.QuietFor(LimitOf(rank), now);
    if (warned_.contains(index)) continue;
    unreported.push_back(index);
    if (rank.QuietFor(kSilenceWarning, now)) time_left = rank.last_heard + LimitOf(rank) - now;
  }
  if (stop) return SilenceStop(quiet, roster, now);
  if (!time_left) return std::nullopt;
  warned_.insert(unreported.begin(), unreported.end());
  v1::Finding finding = Silence(v1::SEVERITY_WARNING, unreported, roster, now);
  finding.set_advice(
      absl::StrCat(kAdvice, " The job stops in ", DescribeDuration(*time_left), "."));
  return finding;
}

}  // namespace gradsync::server
