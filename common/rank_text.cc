#include "common/rank_text.h"

#include <cstddef>

#include "absl/strings/str_cat.h"

namespace gradsync {

std::string FormatRankSet(std::span<const std::uint32_t> ranks) {
  std::string text;
  for (std::size_t first = 0; first < ranks.size();) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    absl::StrAppend(&text, first == 0 ? "" : ",", ranks[first]);
    if (last > first) absl::StrAppend(&text, "-", ranks[last]);
    first = last + 1;
  }
  return text;
}

std::string NameEveryRank(std::span<const std::uint32_t> ranks) {
  if (ranks.empty()) return "no rank";
  return absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ", FormatRankSet(ranks));
}

std::string NameRanks(std::span<const std::uint32_t> ranks) {
  constexpr std::size_t kMostRuns = 8;
  std::size_t runs = 1;
  for (std::size_t i = 1; i < ranks.size(); ++i) {
    if (ranks[i] != ranks[i - 1] + 1 && ++runs > kMostRuns) {
      return absl::StrCat(NameEveryRank(ranks.first(i)), ",... (", ranks.size(), " in all)");
    }
  }
  return NameEveryRank(ranks);
}

}  // namespace gradsync
