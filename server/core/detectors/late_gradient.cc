#include "server/core/detectors/late_gradient.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/bitmap.h"
#include "common/module_names.h"
#include "common/rank_text.h"
#include "server/core/findings/evidence.h"

namespace gradsync::server {
namespace {

std::vector<std::string> Names(const v1::Parameters& parameters, const std::string& bitmap) {
  std::vector<std::string> names;
  ForEachBit(bitmap, [&](std::size_t index) {
    names.push_back(parameters.specs(static_cast<int>(index)).name());
  });
  return names;
}

}  // namespace

v1::Finding LateGradientStop(const LostGradients& lost, const ParameterSet& set, Reports reports,
                             const Group& group, const Roster& roster) {
  const ModuleNames modules(Names(set.parameters(), set.differentiable()));
  std::string all_stale;
  Tally tally;
  Ranks ranks;
  for (const auto& [member, stale] : lost) {
    AddBits(all_stale, stale);
    ranks.push_back(group.ranks()[member]);
    const char* what = reports[member]->skipped()
                           ? "skipped the step after it had sent these gradients"
                           : "these gradients changed, or came as rows, after their bucket left";
    tally.Add(ranks.back(), absl::StrCat(what, "\n", modules.List(Names(set.parameters(), stale))));
  }

  std::ranges::sort(ranks);
  v1::Finding finding = NewFinding(
      v1::FINDING_KIND_LATE_GRADIENT, v1::SEVERITY_STOP,
      absl::StrCat("at step ", set.steps(), ", gradients of ", Quote(set.name()), " on ",
                   NameRanks(ranks), " would have to be sent again, but were averaged in place."),
      ranks, roster);
  for (const std::string& name : Names(set.parameters(), all_stale)) finding.add_parameters(name);
  tally.AddTo(finding);
  finding.set_advice(
      "gradient_as_bucket_view keeps one copy of the gradients, so a bucket cannot be redone after "
      "a backward that raised, or for a gradient that arrives twice. Turn it off.");
  return finding;
}

}  // namespace gradsync::server
