#include "server/core/bulletin.h"

#include <cstddef>
#include <utility>

#include "common/policy.h"

namespace gradsync::server {
namespace {

constexpr std::size_t kFindingsKept = 64;
constexpr std::size_t kKeysPerKind = 32;

bool IsPowerOfTen(std::uint64_t count) {
  while (count % 10 == 0) count /= 10;
  return count == 1;
}

}  // namespace

std::optional<v1::Notice> Bulletin::Admit(Report report, const v1::Settings& settings) {
  if (stopped_) return std::nullopt;
  v1::Finding& finding = report.finding;
  const v1::Action action = ActionFor(settings, finding.kind());
  if (action == v1::ACTION_IGNORE) {
    if (report.adjustable || finding.severity() != v1::SEVERITY_STOP) return std::nullopt;
  } else if (report.adjustable && action != v1::ACTION_UNSPECIFIED) {
    finding.set_severity(action == v1::ACTION_STOP ? v1::SEVERITY_STOP : v1::SEVERITY_WARNING);
  }
  stopped_ = finding.severity() == v1::SEVERITY_STOP;

  finding.set_count(1);
  if (!stopped_ && !report.fold_key.empty()) {
    finding.set_count(Count(finding.kind(), report.fold_key));
    std::erase_if(kept_, [&](const Kept& earlier) {
      return earlier.finding.kind() == finding.kind() && earlier.fold_key == report.fold_key;
    });
  }
  kept_.push_back({finding, report.fold_key});
  if (kept_.size() > kFindingsKept) kept_.pop_front();
  if (!IsPowerOfTen(finding.count())) return std::nullopt;

  v1::Notice notice;
  notice.set_quiet(report.quiet && finding.severity() == v1::SEVERITY_NOTE);
  *notice.mutable_finding() = std::move(finding);
  return notice;
}

std::uint64_t Bulletin::Count(v1::FindingKind kind, std::string& key) {
  std::map<std::string, std::uint64_t>& counts = counts_[kind];
  if (counts.size() >= kKeysPerKind && !counts.contains(key)) key = "the rest";
  return ++counts[key];
}

void Bulletin::Describe(v1::JobStatus& status) const {
  for (const Kept& kept : kept_) *status.add_findings() = kept.finding;
}

}  // namespace gradsync::server
