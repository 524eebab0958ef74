#include "server/core/findings/finding_log.h"

#include <cstddef>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/finding_text.h"
#include "common/policy.h"
#include "common/text.h"

namespace gradsync::server {
namespace {

constexpr std::size_t kFindingsKept = 64;
constexpr std::size_t kKeysPerKind = 32;
constexpr std::size_t kHeadlineBytes = 300;

bool IsPowerOfTen(std::uint64_t count) {
  while (count % 10 == 0) count /= 10;
  return count == 1;
}

}  // namespace

std::optional<v1::Notice> FindingLog::Admit(FindingDraft draft, const v1::Settings& settings) {
  if (stopped_) return std::nullopt;
  v1::Finding& finding = draft.finding;
  const v1::Severity drafted = finding.severity();
  const v1::Action action = ActionFor(settings, finding.kind());
  if (action == v1::ACTION_IGNORE) {
    if (draft.adjustable || finding.severity() != v1::SEVERITY_STOP) return std::nullopt;
  } else if (draft.adjustable && action != v1::ACTION_UNSPECIFIED) {
    finding.set_severity(action == v1::ACTION_STOP ? v1::SEVERITY_STOP : v1::SEVERITY_WARNING);
  }
  stopped_ = finding.severity() == v1::SEVERITY_STOP;

  Repeats alone;
  const bool folds = !stopped_ && !draft.fold_key.empty();
  Repeats& repeats = folds ? RepeatsOf(finding.kind(), draft.fold_key) : alone;
  if (++repeats.count == 1) repeats.number = ++last_number_;
  finding.set_count(repeats.count);
  finding.set_number(repeats.number);
  if (finding.severity() != v1::SEVERITY_NOTE) {
    headline_ = absl::StrCat(std::string(KindName(finding.kind())), ": ",
                             Clip(finding.summary(), kHeadlineBytes));
  }
  if (folds) {
    std::erase_if(kept_, [&](const Kept& earlier) {
      return earlier.finding.kind() == finding.kind() && earlier.fold_key == draft.fold_key;
    });
  }
  kept_.push_back({finding, draft.fold_key});
  if (kept_.size() > kFindingsKept) kept_.pop_front();
  if (!IsPowerOfTen(finding.count())) return std::nullopt;

  v1::Notice notice;
  notice.set_quiet(draft.quiet && finding.severity() == drafted);
  *notice.mutable_finding() = std::move(finding);
  return notice;
}

FindingLog::Repeats& FindingLog::RepeatsOf(v1::FindingKind kind, std::string& key) {
  std::map<std::string, Repeats>& by_key = repeats_[kind];
  if (by_key.size() >= kKeysPerKind && !by_key.contains(key)) key = "the rest";
  return by_key[key];
}

void FindingLog::Describe(v1::JobSummary& summary) const {
  summary.set_findings(last_number_);
  summary.set_headline(headline_);
}

void FindingLog::Describe(v1::JobStatus& status) const {
  for (const Kept& kept : kept_) *status.add_findings() = kept.finding;
}

}  // namespace gradsync::server
