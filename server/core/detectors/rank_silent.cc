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

v1::Finding CutOff(const Ranks& ranks, const Roster& roster) {
  v1::Finding finding = NewFinding(
      v1::FINDING_KIND_RANK_SILENT, v1::SEVERITY_WARNING,
      absl::StrCat(NameRanks(ranks), ranks.size() == 1 ? " is" : " are",
                   " cut off from the coordinator, but still training with the other ranks."),
      ranks, roster);
  finding.set_advice(
      "The job goes on. Its steps are not diagnosed until every rank can reach the coordinator.");
  return finding;
}

}  // namespace

v1::Finding SilenceStop(const Ranks& ranks, const Roster& roster, Time now) {
  return Silence(v1::SEVERITY_STOP, ranks, roster, now);
}

std::optional<FindingDraft> SilenceDetector::Check(const Roster& roster,
                                                   const v1::Settings& settings, Time now) {
  std::erase_if(warned_, [&](std::uint32_t rank) {
    return !roster[rank].QuietFor(kMissedHeartbeats, now) && !roster[rank].unreported_since;
  });
  // Ranks that fell silent together sent their last heartbeats up to an interval apart. So once any
  // rank is overdue, all that are like it share its finding.
  Ranks quiet;
  Ranks cut_off;
  bool is_quiet_due = false;
  bool is_cut_off_due = false;
  for (std::uint32_t index = 0; index < roster.size(); ++index) {
    const Rank& rank = roster[index];
    if (rank.IsCutOff(kSilenceWarning, now)) {
      if (warned_.contains(index)) continue;
      cut_off.push_back(index);
      is_cut_off_due |= now - rank.unreported_since.value_or(now) >= kSilenceWarning;
    } else if (rank.QuietFor(kMissedHeartbeats, now) && !warned_.contains(index)) {
      quiet.push_back(index);
      is_quiet_due |= rank.QuietFor(kSilenceWarning, now);
    }
  }
  if (is_cut_off_due) {
    warned_.insert(cut_off.begin(), cut_off.end());
    return FindingDraft{.finding = CutOff(cut_off, roster),
                        .fold_key = "cut off " + FormatRankSet(cut_off),
                        .adjustable = false};
  }
  if (!is_quiet_due) return std::nullopt;
  warned_.insert(quiet.begin(), quiet.end());
  v1::Finding finding = Silence(v1::SEVERITY_WARNING, quiet, roster, now);
  if (ActionFor(settings, v1::FINDING_KIND_RANK_SILENT) != v1::ACTION_STOP) {
    absl::StrAppend(finding.mutable_advice(),
                    " The job goes on if it is back before the others' timeout.");
  }
  return FindingDraft{std::move(finding), FormatRankSet(quiet)};
}

}  // namespace gradsync::server
