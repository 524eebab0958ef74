// Formats lists of ranks for people, with runs of consecutive ranks folded into ranges. In every
// function, `ranks` must be ascending.
#ifndef GRADSYNC_COMMON_RANK_TEXT_H_
#define GRADSYNC_COMMON_RANK_TEXT_H_

#include <cstdint>
#include <span>
#include <string>

namespace gradsync {

// Returns text such as "0-40,42-63".
std::string FormatRankSet(std::span<const std::uint32_t> ranks);

// Returns text such as "rank 3", "ranks 0-40,42-63" or "no rank".
std::string NameEveryRank(std::span<const std::uint32_t> ranks);

// Like NameEveryRank(), but short enough for a sentence. After eight runs it only gives the total:
// "ranks 0,2,4,6,8,10,12,14,... (512 in all)".
std::string NameRanks(std::span<const std::uint32_t> ranks);

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_RANK_TEXT_H_
