#include "client/finding_status.h"

#include <optional>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/cord.h"
#include "common/finding_text.h"
#include "gradsync/finding.h"

namespace gradsync {
namespace {

constexpr absl::string_view kPayloadType = "type.googleapis.com/gradsync.v1.Finding";

}  // namespace

absl::Status internal::StatusOf(const v1::Finding& finding) {
  // Untagged, because the tagged report is printed once per job and this is raised on every rank.
  const std::string text = RenderFinding(finding, "");
  absl::Status status = absl::AbortedError(absl::StripTrailingAsciiWhitespace(text));
  status.SetPayload(kPayloadType, absl::Cord(finding.SerializeAsString()));
  return status;
}

std::optional<Finding> FindingOf(const absl::Status& status) {
  const auto payload = status.GetPayload(kPayloadType);
  v1::Finding message;
  if (!payload.has_value() || !message.ParseFromString(std::string(*payload))) return std::nullopt;
  Finding finding{.kind = std::string(KindName(message.kind())),
                  .summary = message.summary(),
                  .parameters = {message.parameters().begin(), message.parameters().end()}};
  for (const v1::Process& culprit : message.culprits()) {
    finding.ranks.push_back(static_cast<int>(culprit.rank()));
  }
  return finding;
}

}  // namespace gradsync
