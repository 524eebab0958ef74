#include "client/control/finding_status.h"

#include <optional>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/cord.h"
#include "common/finding_text.h"
#include "common/text.h"

namespace gradsync {
namespace {

constexpr absl::string_view kPayloadType = "type.googleapis.com/gradsync.v1.Finding";

}  // namespace

Finding internal::PublicFinding(const v1::Finding& finding) {
  // Render without the "[gradsync]" prefix. That marks the report which is printed once for the
  // whole job, whereas this text goes into an error on every rank.
  const std::string text = RenderFinding(finding, "");
  Finding shown{.kind = std::string(KindName(finding.kind())),
                .severity = SeverityName(finding.severity()),
                .summary = Printable(finding.summary()),
                .parameters = {finding.parameters().begin(), finding.parameters().end()},
                .text = std::string(absl::StripTrailingAsciiWhitespace(text)),
                .spoils_weights = finding.spoils_weights(),
                .job = finding.job(),
                .step = finding.step()};
  for (const v1::Process& culprit : finding.culprits()) {
    shown.ranks.push_back(static_cast<int>(culprit.rank()));
  }
  return shown;
}

absl::Status internal::StatusOf(const v1::Finding& finding) {
  absl::Status status = absl::AbortedError(PublicFinding(finding).text);
  status.SetPayload(kPayloadType, absl::Cord(finding.SerializeAsString()));
  return status;
}

std::optional<Finding> FindingOf(const absl::Status& status) {
  const auto payload = status.GetPayload(kPayloadType);
  v1::Finding message;
  if (!payload.has_value() || !message.ParseFromString(std::string(*payload))) return std::nullopt;
  return internal::PublicFinding(message);
}

}  // namespace gradsync
