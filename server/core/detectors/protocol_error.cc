#include "server/core/detectors/protocol_error.h"

#include "absl/strings/str_cat.h"
#include "server/core/findings/evidence.h"

namespace gradsync::server {

v1::Finding MalformedMessage(std::uint32_t rank, const std::string& problem, const Roster& roster) {
  v1::Finding finding =
      NewFinding(v1::FINDING_KIND_PROTOCOL_ERROR, v1::SEVERITY_STOP,
                 absl::StrCat("rank ", rank, " sent a malformed message."), {rank}, roster);
  AddEvidence({rank}, problem, finding);
  finding.set_advice(
      "This is a fault in its client, not in the training script. Check that the ranks and the "
      "coordinator run the same release of gradsync.");
  return finding;
}

}  // namespace gradsync::server
