#include "server/core/detectors/unsupported.h"

#include "absl/strings/str_cat.h"
#include "server/core/findings/evidence.h"

namespace gradsync::server {

v1::Finding UnsupportedUse(std::uint32_t rank, const Roster& roster) {
  v1::Finding finding =
      NewFinding(v1::FINDING_KIND_UNSUPPORTED, v1::SEVERITY_STOP,
                 absl::StrCat("rank ", rank,
                              " uses something for which gradsync cannot promise the right "
                              "gradients."),
                 {rank}, roster);
  AddEvidence({rank}, "raised an error\n" + roster[rank].goodbye.value_or(""), finding);
  // The rank may have updated its weights with gradients that were never averaged.
  finding.set_spoils_weights(true);
  finding.set_advice("Change the script as that error says, or run it with GRADSYNC_DISABLE=1.");
  return finding;
}

}  // namespace gradsync::server
