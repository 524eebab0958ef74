// The one renderer of findings.
#ifndef GRADSYNC_COMMON_FINDING_TEXT_H_
#define GRADSYNC_COMMON_FINDING_TEXT_H_

#include <string>
#include <string_view>

#include "gradsync/v1/finding.pb.h"

namespace gradsync {

// Such as "model-mismatch".
std::string_view KindName(v1::FindingKind kind);

// The whole finding, with `prefix` before and a newline after each line. Control characters in
// names and messages are escaped.
std::string RenderFinding(const v1::Finding& finding, std::string_view prefix = "[gradsync] ");

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_FINDING_TEXT_H_
