#include "server/core/detectors/operation_mismatch.h"

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/rank_text.h"
#include "server/core/findings/descriptions.h"
#include "server/core/findings/evidence.h"
#include "server/core/state/matching.h"

namespace gradsync::server {
namespace {

// A string that is equal for operations that agree, by which the majority is found. With
// `only_steps`, all heads are steps or follows, and the steps' parameter sets are what differs.
std::string Signature(const v1::Operation& operation, bool only_steps) {
  if (operation.has_collective())
    return "collective " + CollectiveSignature(operation.collective());
  if (operation.has_framework_collective()) {
    return "framework " + operation.framework_collective().signature();
  }
  if (!IsStepOrFollow(operation)) return absl::StrCat(operation.kind_case());
  std::string signature = "step";
  for (const v1::SetReport& report : operation.step().reports()) {
    if (only_steps) absl::StrAppend(&signature, " ", report.set());
  }
  return signature;
}

}  // namespace

v1::Finding OperationMismatch(const Group& group, const Roster& roster, Time now) {
  const bool only_steps = !group.conflict_since();
  Tally variants;
  Tally seen;
  bool any_step = false;
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    const std::uint32_t rank = group.ranks()[member];
    const PendingOperation* head = group.head(member);
    if (head == nullptr) {
      seen.Add(rank, "not arrived; " + DescribeRank(roster[rank], now));
      continue;
    }
    seen.Add(rank, "at " + DescribeOperation(*head, group));
    any_step |= IsStepOrFollow(head->operation);
    if (only_steps && head->operation.has_follow()) continue;
    variants.Add(rank, Signature(head->operation, only_steps));
  }
  const std::vector<Tally::Entry> entries = variants.Entries();
  const Ranks odd = OddRanks(entries);
  v1::Finding finding = NewFinding(
      v1::FINDING_KIND_OPERATION_MISMATCH, v1::SEVERITY_STOP,
      absl::StrCat(NameRanks(odd), odd.size() == 1 ? " is" : " are",
                   " not at the same operation as ", NameRanks(entries.front().ranks), "."),
      odd, roster);
  seen.AddTo(finding);
  if (only_steps) {
    finding.set_advice(
        "Their backwards reached different models. Every rank's backward must reach the same "
        "wrapped models, or use no_sync() on those that it should not synchronise.");
  } else if (const std::optional<std::string> advice = AdviceOfHeads(group)) {
    finding.set_advice(*advice);
  } else if (any_step) {
    finding.set_advice(
        "If one side ran more backwards than the other, give every rank the same number of batches "
        "or use join(), and call skip_step() for a batch that one rank drops. Otherwise look for a "
        "collective call that only some ranks make.");
  } else {
    finding.set_advice(
        "Every rank must make the same collective calls in the same order, with matching "
        "arguments. Look for a branch that depends on the rank or on its data.");
  }
  return finding;
}

v1::Finding LaunchOrderMismatch(const Group& group, const Roster& roster) {
  Tally seen;
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    const PendingOperation& head = *group.head(member);
    if (!head.operation.has_step()) continue;
    seen.Add(group.ranks()[member],
             absl::StrCat("at ", DescribeOperation(head, group), "\nsent buckets of the sets [",
                          absl::StrJoin(head.operation.step().launch_order(), ", "), "]"));
  }
  const std::vector<Tally::Entry> entries = seen.Entries();
  const Ranks odd = OddRanks(entries);
  v1::Finding finding = NewFinding(
      v1::FINDING_KIND_OPERATION_MISMATCH, v1::SEVERITY_STOP,
      absl::StrCat(NameRanks(odd), " sent several models' gradients in another order than ",
                   NameRanks(entries.front().ranks), "."),
      odd, roster);
  seen.AddTo(finding);
  finding.set_advice(
      "The order follows from which models have run a forward since their last step. Put a forward "
      "that only some ranks run under torch.no_grad().");
  return finding;
}

}  // namespace gradsync::server
