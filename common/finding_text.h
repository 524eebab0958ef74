// The one renderer of findings.
#ifndef GRADSYNC_COMMON_FINDING_TEXT_H_
#define GRADSYNC_COMMON_FINDING_TEXT_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "gradsync/v1/finding.pb.h"

namespace gradsync {

// Such as "model-mismatch".
std::string_view KindName(v1::FindingKind kind);

// "note", "warning" or "error".
const char* SeverityName(v1::Severity severity);

v1::FindingRecord RecordOf(const v1::Finding& finding, const std::string& job,
                           std::uint32_t generation);

// The whole finding, with `prefix` before and a newline after each line. Control characters in
// names and messages are escaped.
std::string RenderFinding(const v1::Finding& finding, std::string_view prefix = "[gradsync] ");
std::string RenderFinding(const v1::FindingRecord& finding, std::string_view prefix);

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_FINDING_TEXT_H_
