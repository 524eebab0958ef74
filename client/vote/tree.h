// The tree in which the members of a group vote.
//
// A member's parent is its own number with the lowest non-zero octal digit cleared. So each subtree
// is a range of consecutive members, the ranks of a node with eight GPUs form one subtree, and both
// the depth and the number of children grow with the logarithm of the group's size.
#ifndef GRADSYNC_CLIENT_VOTE_TREE_H_
#define GRADSYNC_CLIENT_VOTE_TREE_H_

#include <bit>
#include <cstdint>
#include <vector>

namespace gradsync::internal {

inline constexpr std::uint32_t kTreeRadix = 8;

// The place value of the lowest non-zero digit of `member`, which must not be zero.
constexpr std::uint32_t LowestPlace(std::uint32_t member) {
  constexpr unsigned kBits = std::countr_zero(kTreeRadix);
  return 1U << (static_cast<unsigned>(std::countr_zero(member)) / kBits * kBits);
}

// `member` must not be zero.
constexpr std::uint32_t ParentOf(std::uint32_t member) {
  return member - (member % (LowestPlace(member) * kTreeRadix));
}

// Ascending.
inline std::vector<std::uint32_t> ChildrenOf(std::uint32_t member, std::uint32_t size) {
  const std::uint32_t span = member == 0 ? size : LowestPlace(member);
  std::vector<std::uint32_t> children;
  for (std::uint32_t offset = 1; offset < span && member + offset < size;
       offset += LowestPlace(offset)) {
    children.push_back(member + offset);
  }
  return children;
}

// The neighbour of `member` that is on the way to `target`, which is another member.
constexpr std::uint32_t NextHop(std::uint32_t member, std::uint32_t target) {
  for (; target > member; target = ParentOf(target)) {
    if (ParentOf(target) == member) return target;
  }
  return ParentOf(member);
}

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_VOTE_TREE_H_
