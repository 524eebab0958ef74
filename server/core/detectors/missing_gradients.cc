#include "server/core/detectors/missing_gradients.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/as_span.h"
#include "common/bitmap.h"
#include "common/rank_text.h"
#include "common/tensors.h"
#include "server/core/findings/evidence.h"

namespace gradsync::server {
namespace {

constexpr std::size_t kMaxGroupsInNote = 4;

std::string DescribeRecord(const v1::MissingGradient& missing, const v1::SetStatus& set) {
  std::string text = absl::StrCat("on ", NameEveryRank(AsSpan(missing.ranks())), ", in ",
                                  missing.steps(), " of ", Count(set.steps(), "step"));
  if (missing.never_used()) return text + " (never used by any rank)";
  if (missing.steps_unused() == 0) return text + " (another rank always had one)";
  return absl::StrCat(text, " (in ", missing.steps_unused(), ", no rank had one)");
}

}  // namespace

bool MissingGradients::Observe(const v1::Parameters& parameters, const std::string& differentiable,
                               const SetStepRecord& step) {
  if (step.replaced_parameters && !counts_.empty())
    Redeclare(*step.replaced_parameters, parameters);
  counts_.resize(parameters.specs_size());
  ever_missed_.resize(step.reports.size());

  // A large group's reports do not fit in the cache, so read them again only if the summary shows
  // that a gradient may be missing.
  std::string missed(differentiable);
  RemoveBits(missed, step.summary.used_by_all);
  RemoveBits(missed, step.summary.frozen_on_all);
  const bool may_have_missed = AnyBit(missed);
  std::string missed_by_any;
  for (std::size_t member = 0; may_have_missed && member < step.reports.size(); ++member) {
    const v1::SetReport* report = step.reports[member];
    if (report == nullptr || report->skipped()) continue;
    missed = differentiable;
    RemoveBits(missed, report->used());
    RemoveBits(missed, report->frozen());
    if (!AnyBit(missed)) continue;
    AddBits(ever_missed_[member], missed);
    AddBits(missed_by_any, missed);
    KeepBits(missed, step.sent);
    ForEachBit(missed, [&](std::size_t index) { ++counts_[index].sent_as_zeros; });
  }
  bool any_new = false;
  for (std::size_t index = 0; index < counts_.size(); ++index) {
    Counts& counts = counts_[index];
    counts.ever_used |= TestBit(step.summary.used_by_any, index);
    if (!TestBit(missed_by_any, index)) continue;
    if (counts.missed++ == 0) {
      counts.first_step = step.step;
      any_new = true;
    }
    counts.last_step = step.step;
    if (!TestBit(step.summary.used_by_any, index)) ++counts.unused;
  }
  return any_new;
}

void MissingGradients::Redeclare(const v1::Parameters& before, const v1::Parameters& after) {
  MissingGradients kept;
  kept.counts_.resize(after.specs_size());
  kept.ever_missed_.resize(ever_missed_.size());
  int old_index = 0;
  for (int index = 0; index < after.specs_size(); ++index) {
    const std::string& name = after.specs(index).name();
    while (old_index < before.specs_size() && before.specs(old_index).name() < name) ++old_index;
    if (old_index == before.specs_size() || before.specs(old_index).name() != name) continue;
    kept.counts_[index] = counts_[old_index];
    if (counts_[old_index].missed == 0) continue;
    for (std::size_t member = 0; member < ever_missed_.size(); ++member) {
      if (TestBit(ever_missed_[member], old_index)) SetBit(kept.ever_missed_[member], index);
    }
  }
  *this = std::move(kept);
}

void MissingGradients::Describe(const v1::Parameters& parameters,
                                std::span<const std::uint32_t> ranks, v1::SetStatus& status) const {
  for (int index = 0; index < std::ssize(counts_); ++index) {
    const Counts& counts = counts_[index];
    if (counts.missed == 0) continue;
    v1::MissingGradient& missing = *status.add_missing_gradients();
    missing.set_parameter(parameters.specs(index).name());
    missing.set_steps(counts.missed);
    missing.set_steps_unused(counts.unused);
    missing.set_never_used(!counts.ever_used);
    missing.set_first_step(counts.first_step);
    missing.set_last_step(counts.last_step);
    missing.set_wasted_bytes(counts.sent_as_zeros * ByteSize(parameters.specs(index)));
    for (std::size_t member = 0; member < ranks.size(); ++member) {
      if (TestBit(ever_missed_[member], index)) missing.add_ranks(ranks[member]);
    }
    std::sort(missing.mutable_ranks()->begin(), missing.mutable_ranks()->end());
  }
}

std::vector<MissingAlike> ClusterMissingGradients(const v1::SetStatus& set) {
  std::vector<const v1::MissingGradient*> worst_first;
  for (const v1::MissingGradient& missing : set.missing_gradients()) {
    worst_first.push_back(&missing);
  }
  std::ranges::sort(worst_first, [](const v1::MissingGradient* a, const v1::MissingGradient* b) {
    if (a->never_used() != b->never_used()) return a->never_used();
    return a->steps() != b->steps() ? a->steps() > b->steps() : a->parameter() < b->parameter();
  });
  std::vector<MissingAlike> groups;
  std::map<std::string, std::size_t> positions;
  for (const v1::MissingGradient* missing : worst_first) {
    const auto [entry, added] = positions.try_emplace(DescribeRecord(*missing, set), groups.size());
    if (added) groups.push_back({.how = entry->first});
    groups[entry->second].parameters.push_back(missing->parameter());
    groups[entry->second].wasted_bytes += missing->wasted_bytes();
  }
  return groups;
}

ModuleNames ModulesOf(const v1::SetStatus& set) {
  std::vector<std::string> names(set.parameters().begin(), set.parameters().end());
  for (const v1::BucketStatus& bucket : set.buckets()) {
    names.insert(names.end(), bucket.parameters().begin(), bucket.parameters().end());
  }
  return ModuleNames(names);
}

FindingDraft MissingGradientNote(const v1::SetStatus& set, const Roster& roster) {
  std::set<std::uint32_t> lacking;
  for (const v1::MissingGradient& missing : set.missing_gradients()) {
    lacking.insert(missing.ranks().begin(), missing.ranks().end());
  }
  const Ranks ranks(lacking.begin(), lacking.end());
  v1::Finding finding =
      NewFinding(v1::FINDING_KIND_MISSING_GRADIENT, v1::SEVERITY_NOTE,
                 absl::StrCat(Count(set.missing_gradients_size(), "parameter"), " of ",
                              Quote(set.name()), " had no gradient on ", NameRanks(ranks), "."),
                 std::cmp_equal(ranks.size(), set.ranks_size()) ? Ranks() : ranks, roster);
  for (const v1::MissingGradient& missing : set.missing_gradients()) {
    finding.add_parameters(missing.parameter());
  }
  const ModuleNames modules = ModulesOf(set);
  const std::vector<MissingAlike> groups = ClusterMissingGradients(set);
  for (std::size_t i = 0; i < std::min(groups.size(), kMaxGroupsInNote); ++i) {
    AddEvidence({}, absl::StrCat(groups[i].how, "\n", modules.List(groups[i].parameters)), finding);
  }
  finding.set_advice(absl::StrCat(
      set.framework().empty() ? "The averages are right: a missing gradient counts as zero. " : "",
      "If these should train, see that their outputs reach the loss. If not, freeze or remove "
      "them."));
  return {.finding = std::move(finding), .fold_key = "of " + set.name(), .quiet = true};
}

}  // namespace gradsync::server
