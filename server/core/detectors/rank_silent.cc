#include "server/core/detectors/rank_silent.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/policy.h"
#include "common/rank_text.h"
#include "server/core/findings/descriptions.h"

namespace gradsync::server {
namespace {

constexpr const char* kAdvice =
    "The process is frozen (stopped, swapping, or under a debugger), or its host is down or cut "
    "off.";

// How long the rank may be silent before that alone stops the job. Absent if its stream has not
// broken. Never less than a few heartbeats, however short the timeout, because a healthy rank is
// quiet between heartbeats.
std::optional<Duration> LimitOf(const Rank& rank, bool tolerated) {
  if (!rank.broken()) return std::nullopt;
  return std::clamp(rank.timeout, kMissedHeartbeats, tolerated ? Duration::max() : kSilenceLimit);
}

std::string Outlook(const Rank& rank, bool tolerated, Time now) {
  const std::optional<Duration> limit = LimitOf(rank, tolerated);
  if (!limit) return " The job goes on if it is back before the others' timeout.";
  return absl::StrCat(" The job stops in ", DescribeDuration(rank.last_heard + *limit - now), ".");
}

v1::Finding Silence(v1::Severity severity, const Ranks& ranks, const Roster& roster, Time now) {
  Duration shortest = Duration::max();
  Duration longest{};
  Tally seen;
  for (const std::uint32_t rank : ranks) {
    shortest = std::min(shortest, now - roster[rank].last_heard);
    longest = std::max(longest, now - roster[rank].last_heard);
    seen.Add(rank, DescribeRank(roster[rank], now));
  }
  std::string length = DescribeDuration(longest);
  if (DescribeDuration(shortest) != length) length.insert(0, "up to ");
  v1::Finding finding =
      NewFinding(v1::FINDING_KIND_RANK_SILENT, severity,
                 absl::StrCat(NameRanks(ranks), ranks.size() == 1 ? " has" : " have",
                              " sent no heartbeat for ", length, "."),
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

std::optional<FindingDraft> SilenceDetector::Check(const Roster& roster,
                                                   const v1::Settings& settings, Time now) {
  const bool tolerated = Tolerates(settings, v1::FINDING_KIND_RANK_SILENT);
  std::erase_if(warned_,
                [&](std::uint32_t rank) { return !roster[rank].QuietFor(kMissedHeartbeats, now); });
  // Ranks that fell silent together sent their last heartbeats up to an interval apart. So once any
  // rank is overdue, all quiet ranks share its finding.
  Ranks quiet;
  Ranks unreported;
  bool stop = false;
  const Rank* overdue = nullptr;
  for (std::uint32_t index = 0; index < roster.size(); ++index) {
    const Rank& rank = roster[index];
    if (!rank.QuietFor(kMissedHeartbeats, now)) continue;
    quiet.push_back(index);
    const std::optional<Duration> limit = LimitOf(rank, tolerated);
    stop |= limit && rank.QuietFor(*limit, now);
    if (warned_.contains(index)) continue;
    unreported.push_back(index);
    if (rank.QuietFor(kSilenceWarning, now)) overdue = &rank;
  }
  if (stop) return FindingDraft{.finding = SilenceStop(quiet, roster, now), .adjustable = false};
  if (overdue == nullptr) return std::nullopt;
  warned_.insert(unreported.begin(), unreported.end());
  v1::Finding finding = Silence(v1::SEVERITY_WARNING, unreported, roster, now);
  if (ActionFor(settings, v1::FINDING_KIND_RANK_SILENT) != v1::ACTION_STOP) {
    finding.set_advice(kAdvice + Outlook(*overdue, tolerated, now));
  }
  return FindingDraft{std::move(finding), FormatRankSet(unreported)};
}

}  // namespace gradsync::server
