// Turns findings into text for people, and into flat records for JSON. Ranks, the daemon and
// gradsyncctl all use these functions, so a finding reads the same everywhere.
#ifndef GRADSYNC_COMMON_FINDING_TEXT_H_
#define GRADSYNC_COMMON_FINDING_TEXT_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "gradsync/v1/finding.pb.h"

namespace gradsync {

// Returns the public name of `kind`, such as "model-mismatch".
std::string_view KindName(v1::FindingKind kind);

// Returns "note", "warning" or "error".
const char* SeverityName(v1::Severity severity);

// Converts `finding` to the form that is written as JSON. `job` is the job's name.
v1::FindingRecord RecordOf(const v1::Finding& finding, const std::string& job,
                           std::uint32_t generation);

// Renders the whole finding: its summary, evidence and advice. Each line starts with `prefix` and
// ends with a newline. Control characters in names and messages are escaped.
std::string RenderFinding(const v1::Finding& finding, std::string_view prefix = "[gradsync] ");
std::string RenderFinding(const v1::FindingRecord& finding, std::string_view prefix);

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_FINDING_TEXT_H_
