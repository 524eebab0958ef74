#include "server/core/detectors/mixed_parameters.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/module_names.h"
#include "common/rank_text.h"
#include "server/core/findings/descriptions.h"
#include "server/core/findings/evidence.h"

namespace gradsync::server {
namespace {

const v1::Contents& ContentsOf(const Group& group, std::uint32_t member) {
  return group.head(member)->operation.framework_collective().contents();
}

// The id of a model whose members have different contents, or zero if there is none.
std::uint64_t MixedModel(const Group& group) {
  std::map<std::uint64_t, const v1::Contents*> first_of_model;
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    const v1::Contents& own = ContentsOf(group, member);
    if (own.model() == 0) continue;
    const v1::Contents& first = *first_of_model.try_emplace(own.model(), &own).first->second;
    if (!std::ranges::equal(own.parameters(), first.parameters())) return own.model();
  }
  return 0;
}

}  // namespace

std::optional<FindingDraft> CheckContents(const Group& group, const WatchedModels& declared,
                                          const Roster& roster) {
  const std::uint64_t id = MixedModel(group);
  const auto model = id == 0 ? nullptr : declared.Find(id);
  if (model == nullptr) return std::nullopt;
  std::vector<std::string> all;
  for (const v1::TensorSpec& spec : model->parameters().specs()) all.push_back(spec.name());

  std::map<std::uint32_t, std::set<std::uint32_t>> by_member;
  std::map<std::uint32_t, std::size_t> holders;  // How many members move each parameter.
  Tally variants;
  bool gradients = false;
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    const v1::Contents& own = ContentsOf(group, member);
    if (own.model() != id) continue;
    std::set<std::uint32_t>& indices = by_member[member];
    for (const std::uint32_t index : own.parameters()) {
      if (index < all.size() && indices.insert(index).second) ++holders[index];
    }
    variants.Add(group.ranks()[member], absl::StrJoin(own.parameters(), ","));
    gradients |= own.gradients();
  }

  std::vector<std::string> not_shared;
  for (const auto& [index, count] : holders) {
    if (count < by_member.size()) not_shared.push_back(all[index]);
  }
  const ModuleNames modules(all);
  const std::vector<Tally::Entry> entries = variants.Entries();
  const Ranks odd = OddRanks(entries);
  v1::Finding finding = NewFinding(
      gradients ? v1::FINDING_KIND_MISSING_GRADIENT : v1::FINDING_KIND_OPERATION_MISMATCH,
      v1::SEVERITY_STOP,
      absl::StrCat(NameRanks(odd), " and ", NameRanks(entries.front().ranks), " would ",
                   gradients ? "add up the gradients" : "put together the shards",
                   " of different parameters of ", Quote(model->name()),
                   not_shared.empty() ? ", because they hold them in another order"
                                      : ": " + modules.List(not_shared),
                   "."),
      odd, roster);
  finding.mutable_parameters()->Add(not_shared.begin(), not_shared.end());
  Tally seen;
  for (const auto& [member, indices] : by_member) {
    std::vector<std::string> own;
    for (const std::uint32_t index : indices) {
      if (holders[index] < by_member.size()) own.push_back(all[index]);
    }
    std::string text = "at " + DescribeOperation(*group.head(member), group);
    if (!not_shared.empty()) {
      absl::StrAppend(&text, "\nof those that differ, it has ",
                      own.empty() ? "none" : modules.List(own));
    }
    seen.Add(group.ranks()[member], std::move(text));
  }
  seen.AddTo(finding);
  finding.set_advice(AdviceOfHeads(group).value_or(""));
  return FindingDraft{.finding = std::move(finding), .adjustable = false};
}

}  // namespace gradsync::server
