#include "common/finding_text.h"

#include <algorithm>
#include <cstddef>

#include "absl/strings/str_cat.h"
#include "common/as_span.h"
#include "common/rank_text.h"
#include "common/text.h"

namespace gradsync {
namespace {

// Returns the start of a line of evidence, which says whom the line is about: "ranks 0-3: " or, for
// a single rank that is a culprit, "rank 4 (node-1, pid 9): ".
std::string Subject(const v1::FindingRecord& finding, const v1::Evidence& evidence) {
  if (evidence.ranks().empty()) return "";
  std::string subject = NameEveryRank(AsSpan(evidence.ranks()));
  if (evidence.ranks_size() == 1) {
    const auto culprit =
        std::ranges::find(finding.culprits(), evidence.ranks(0), &v1::Process::rank);
    if (culprit != finding.culprits().end() && !culprit->host().empty()) {
      absl::StrAppend(&subject, " (", Printable(culprit->host()));
      if (culprit->pid() != 0) absl::StrAppend(&subject, ", pid ", culprit->pid());
      subject += ")";
    }
  }
  return subject + ": ";
}

// Appends the lines of `text` to `out`. The first line is prefixed with `first_lead`, and each
// later line with `other_lead`.
void AppendLines(std::string_view text, const std::string& first_lead,
                 const std::string& other_lead, std::string& out) {
  for (const std::string* lead = &first_lead; !text.empty(); lead = &other_lead) {
    const std::size_t end = std::min(text.find('\n'), text.size());
    absl::StrAppend(&out, *lead, Printable(text.substr(0, end)), "\n");
    text.remove_prefix(std::min(end + 1, text.size()));
  }
}

}  // namespace

std::string_view KindName(v1::FindingKind kind) {
  switch (kind) {
    case v1::FINDING_KIND_MODEL_MISMATCH:
      return "model-mismatch";
    case v1::FINDING_KIND_OPERATION_MISMATCH:
      return "operation-mismatch";
    case v1::FINDING_KIND_RANK_LEFT:
      return "rank-left";
    case v1::FINDING_KIND_RANK_DIED:
      return "rank-died";
    case v1::FINDING_KIND_RANK_SILENT:
      return "rank-silent";
    case v1::FINDING_KIND_STALL:
      return "stall";
    case v1::FINDING_KIND_BYPASS:
      return "bypass";
    case v1::FINDING_KIND_PROTOCOL_ERROR:
      return "protocol-error";
    case v1::FINDING_KIND_MISSING_GRADIENT:
      return "missing-gradient";
    case v1::FINDING_KIND_STRAGGLER:
      return "straggler";
    case v1::FINDING_KIND_NON_FINITE:
      return "non-finite";
    case v1::FINDING_KIND_REPLICA_DRIFT:
      return "replica-drift";
    case v1::FINDING_KIND_BAD_DEVICE:
      return "bad-device";
    case v1::FINDING_KIND_LATE_GRADIENT:
      return "late-gradient";
    case v1::FINDING_KIND_ABORTED:
      return "aborted";
    case v1::FINDING_KIND_UNSUPPORTED:
      return "unsupported";
    case v1::FINDING_KIND_UNAVERAGED_GRADIENT:
      return "unaveraged-gradient";
    case v1::FINDING_KIND_REPEATED_DATA:
      return "repeated-data";
    case v1::FINDING_KIND_RECOVERY:
      return "recovery";
    default:
      return "unknown";
  }
}

const char* SeverityName(v1::Severity severity) {
  switch (severity) {
    case v1::SEVERITY_NOTE:
      return "note";
    case v1::SEVERITY_WARNING:
      return "warning";
    default:
      return "error";
  }
}

v1::FindingRecord RecordOf(const v1::Finding& finding, const std::string& job,
                           std::uint32_t generation) {
  v1::FindingRecord record;
  record.set_job(job);
  record.set_generation(generation);
  record.set_kind(std::string(KindName(finding.kind())));
  record.set_severity(SeverityName(finding.severity()));
  record.set_summary(finding.summary());
  for (const v1::Process& culprit : finding.culprits()) record.add_ranks(culprit.rank());
  *record.mutable_culprits() = finding.culprits();
  *record.mutable_parameters() = finding.parameters();
  *record.mutable_evidence() = finding.evidence();
  record.set_advice(finding.advice());
  record.set_count(std::min<std::uint64_t>(finding.count(), UINT32_MAX));
  record.set_time(DescribeDate(finding.unix_ms()));
  record.set_number(finding.number());
  if (finding.has_step()) record.set_step(std::min<std::uint64_t>(finding.step(), UINT32_MAX));
  return record;
}

std::string RenderFinding(const v1::Finding& finding, std::string_view prefix) {
  return RenderFinding(RecordOf(finding, "", 0), prefix);
}

std::string RenderFinding(const v1::FindingRecord& finding, std::string_view prefix) {
  const std::string lead(prefix);
  std::string text = absl::StrCat(lead, Printable(finding.severity()), " (",
                                  Printable(finding.kind()), "): ", Printable(finding.summary()));
  if (finding.count() > 1) absl::StrAppend(&text, " (Found ", finding.count(), " times.)");
  text += "\n";
  for (const v1::Evidence& evidence : finding.evidence()) {
    AppendLines(evidence.observation(), lead + "  " + Subject(finding, evidence), lead + "    ",
                text);
  }
  AppendLines(finding.advice(), lead + "  ", lead + "  ", text);
  return text;
}

}  // namespace gradsync
