// Sets of ranks as people read them.
#ifndef GRADSYNC_COMMON_RANK_SET_H_
#define GRADSYNC_COMMON_RANK_SET_H_

#include <cstdint>
#include <span>
#include <string>

namespace gradsync {

// Such as "0-40,42-63". `ranks` is ascending.
std::string FormatRankSet(std::span<const std::uint32_t> ranks);

// Such as "rank 3", "ranks 0-40,42-63" or "no rank". `ranks` is ascending.
std::string NameEveryRank(std::span<const std::uint32_t> ranks);

// The same, kept short enough for a sentence: "ranks 0,2,4,6,8,10,12,14,... (512 in all)".
std::string NameRanks(std::span<const std::uint32_t> ranks);

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_RANK_SET_H_
