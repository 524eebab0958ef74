#include "server/core/detectors/late_gradient.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/bitmap.h"
#include "common/module_names.h"
#include "common/rank_set.h"
#include "server/core/findings/evidence.h"

namespace gradsync::server {
namespace {

// The parameters that this member's buckets held wrongly when they left.
std::string Stale(const v1::SetReport& report, const v1::Plan& plan) {
  std::string stale = report.late();
  if (report.sparse().empty()) return stale;
  std::string sparse;
  for (const v1::SparseGradient& rows : report.sparse()) SetBit(sparse, rows.parameter());
  for (const v1::Bucket& bucket : plan.buckets()) {
    if (bucket.launch() == v1::LAUNCH_DEFERRED) break;
    for (const std::uint32_t index : bucket.parameters()) {
      if (TestBit(sparse, index)) SetBit(stale, index);
    }
  }
  return stale;
}

// The parameters that a verdict would have reduced, not gathered as rows or left alone.
std::string Reduced(std::span<const v1::SetReport* const> reports) {
  std::string used;
  std::string dense;
  std::string sparse;
  for (const v1::SetReport* report : reports) {
    if (report == nullptr) continue;
    AddBits(used, report->used());
    AddBits(dense, report->dense());
    for (const v1::SparseGradient& rows : report->sparse()) SetBit(sparse, rows.parameter());
  }
  RemoveBits(sparse, dense);
  RemoveBits(used, sparse);
  return used;
}

std::vector<std::string> Names(const v1::Parameters& parameters, const std::string& bitmap) {
  std::vector<std::string> names;
  ForEachBit(bitmap, [&](std::size_t index) {
    names.push_back(parameters.specs(static_cast<int>(index)).name());
  });
  return names;
}

}  // namespace

std::optional<v1::Finding> CheckLateGradients(const ParameterSet& set,
                                              std::span<const v1::SetReport* const> reports,
                                              const Group& group, const Roster& roster) {
  const auto redeclares = [](const v1::SetReport* report) {
    return report != nullptr && report->has_parameters();
  };
  if (!set.parameters().averaging().in_place() || std::ranges::any_of(reports, redeclares)) {
    return std::nullopt;
  }
  const std::string reduced = Reduced(reports);
  std::optional<ModuleNames> modules;
  std::string all_stale;
  Tally tally;
  Ranks ranks;
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    if (reports[member] == nullptr) continue;
    std::string stale = Stale(*reports[member], set.plan());
    KeepBits(stale, reduced);
    if (!AnyBit(stale)) continue;
    if (!modules) modules.emplace(Names(set.parameters(), set.differentiable()));
    AddBits(all_stale, stale);
    ranks.push_back(group.ranks()[member]);
    const char* what = reports[member]->skipped()
                           ? "skipped the step after it had sent these gradients"
                           : "these gradients changed, or came as rows, after their bucket left";
    tally.Add(ranks.back(),
              absl::StrCat(what, "\n", modules->List(Names(set.parameters(), stale))));
  }
  if (ranks.empty()) return std::nullopt;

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
