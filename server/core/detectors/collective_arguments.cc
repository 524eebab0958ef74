#include "server/core/detectors/collective_arguments.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/rank_text.h"
#include "server/core/findings/descriptions.h"
#include "server/core/findings/evidence.h"

namespace gradsync::server {
namespace {

using Counts = google::protobuf::RepeatedField<std::uint64_t>;

constexpr std::size_t kMaxPairsShown = 4;

struct Difference {
  std::string what;  // Completes the sentence "rank 1 gives ...".
  Ranks odd;         // The ranks to blame, ascending.
  std::vector<std::string> details = {};
};

const v1::FrameworkCollective& CallOf(const Group& group, std::uint32_t member) {
  return group.head(member)->operation.framework_collective();
}

// The ranks for whose call `key` does not give the most common value. Calls for which `key` gives
// nullopt are left out.
template <typename Key>
Ranks RanksInMinority(const Group& group, const Key& key) {
  Tally variants;
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    if (std::optional<std::string> value = key(CallOf(group, member))) {
      variants.Add(group.ranks()[member], *std::move(value));
    }
  }
  return OddRanks(variants.Entries());
}

bool MovesAnything(const v1::FrameworkCollective& call) {
  const auto positive = [](std::uint64_t count) { return count > 0; };
  return std::ranges::any_of(call.sends(), positive) ||
         std::ranges::any_of(call.receives(), positive);
}

// A list with a single count applies to every member.
std::uint64_t CountFor(const Counts& counts, std::uint32_t member) {
  return counts[counts.size() == 1 ? 0 : static_cast<int>(member)];
}

// Compares what each member sends to each other with what that other expects. Blames the members
// that are in the most mismatched pairs.
std::optional<Difference> CompareSplits(const Group& group) {
  Difference difference{.what = "sizes that do not fit the other ranks'"};
  std::vector<std::uint32_t> mismatches(group.size());
  for (std::uint32_t from = 0; from < group.size(); ++from) {
    const Counts& sends = CallOf(group, from).sends();
    for (std::uint32_t to = 0; !sends.empty() && to < group.size(); ++to) {
      const Counts& receives = CallOf(group, to).receives();
      if (receives.empty() || CountFor(sends, to) == CountFor(receives, from)) continue;
      ++mismatches[from];
      if (to != from) ++mismatches[to];
      if (difference.details.size() == kMaxPairsShown) continue;
      difference.details.push_back(absl::StrCat(
          "rank ", group.ranks()[from], " sends ", Count(CountFor(sends, to), "element"),
          " to rank ", group.ranks()[to], ", which expects ", CountFor(receives, from)));
    }
  }
  const std::uint32_t most = std::ranges::max(mismatches);
  if (most == 0) return std::nullopt;
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    if (mismatches[member] == most) difference.odd.push_back(group.ranks()[member]);
  }
  std::ranges::sort(difference.odd);
  return difference;
}

std::optional<Difference> CompareSizes(const Group& group) {
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    const Counts& sends = CallOf(group, member).sends();
    const Counts& receives = CallOf(group, member).receives();
    const bool one_size = sends.size() <= 1 && receives.size() <= 1 &&
                          (sends.empty() || receives.empty() || sends[0] == receives[0]);
    if (!one_size) return CompareSplits(group);
  }
  Ranks odd = RanksInMinority(group, [](const auto& call) -> std::optional<std::string> {
    const Counts& counts = call.sends().empty() ? call.receives() : call.sends();
    if (counts.empty()) return std::nullopt;
    return absl::StrCat(counts[0]);
  });
  if (odd.empty()) return std::nullopt;
  return Difference{"a tensor of another size", std::move(odd)};
}

std::vector<std::int64_t> Squeezed(const v1::Shape& shape) {
  std::vector<std::int64_t> sizes(shape.sizes().begin(), shape.sizes().end());
  std::erase(sizes, 1);
  return sizes;
}

std::optional<Difference> Compare(const Group& group) {
  using Call = v1::FrameworkCollective;
  Ranks odd =
      RanksInMinority(group, [](const Call& call) { return std::optional(call.signature()); });
  if (!odd.empty()) return Difference{"another collective", std::move(odd)};

  odd = RanksInMinority(group, [](const Call& call) {
    return MovesAnything(call) ? std::optional(call.dtype()) : std::nullopt;
  });
  if (!odd.empty()) return Difference{"a tensor of another dtype", std::move(odd)};

  if (std::optional<Difference> sizes = CompareSizes(group)) return sizes;

  const std::size_t dimensions = Squeezed(CallOf(group, 0).common_shape()).size();
  odd = RanksInMinority(group, [&](const Call& call) -> std::optional<std::string> {
    const std::vector<std::int64_t> sizes = Squeezed(call.common_shape());
    if (sizes.size() != dimensions || !call.has_common_shape() || !MovesAnything(call)) {
      return std::nullopt;
    }
    return absl::StrJoin(sizes, ",");
  });
  if (!odd.empty()) return Difference{"a tensor of another shape", std::move(odd)};
  return std::nullopt;
}

}  // namespace

std::optional<FindingDraft> CheckArguments(const Group& group, const Roster& roster) {
  const std::optional<Difference> difference = Compare(group);
  if (!difference) return std::nullopt;
  const Ranks& odd = difference->odd;
  const v1::FrameworkCollective& call =
      CallOf(group, std::ranges::find(group.ranks(), odd.front()) - group.ranks().begin());
  v1::Finding finding =
      NewFinding(v1::FINDING_KIND_OPERATION_MISMATCH, v1::SEVERITY_STOP,
                 absl::StrCat(NameRanks(odd), odd.size() == 1 ? " gives " : " give ",
                              difference->what, " at ", Printable(call.signature()), "."),
                 odd, roster);
  Tally seen;
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    seen.Add(group.ranks()[member], "at " + DescribeOperation(*group.head(member), group));
  }
  seen.AddTo(finding);
  for (const std::string& detail : difference->details) AddEvidence({}, detail, finding);
  finding.set_advice(AdviceOfHeads(group).value_or(
      "Every rank must pass tensors that match. If their size depends on the data, such as a last "
      "batch or a longest sequence, pad them alike or exchange the sizes first."));
  return FindingDraft{std::move(finding), call.call_site() + call.signature()};
}

FindingDraft TransferSizeFinding(const TransferSizeMismatch& mismatch, const Roster& roster) {
  const auto& [sender, receiver, send, receive] = mismatch;
  Ranks both{std::min(sender, receiver), std::max(sender, receiver)};
  v1::Finding finding =
      NewFinding(v1::FINDING_KIND_OPERATION_MISMATCH, v1::SEVERITY_STOP,
                 absl::StrCat("rank ", sender, " sends ", Count(send.bytes(), "byte"), " to rank ",
                              receiver, ", which expects ", receive.bytes(), "."),
                 both, roster);
  AddEvidence({sender}, "at " + DescribeCall(send.description(), send.call_site()), finding);
  AddEvidence({receiver}, "at " + DescribeCall(receive.description(), receive.call_site()),
              finding);
  finding.set_advice("Receive into a tensor of the same size and dtype, or send the shape first.");
  return {std::move(finding), send.call_site() + "/" + receive.call_site()};
}

}  // namespace gradsync::server
