// What follows from a Transfer alone: the size of its flat array, each member's part in that array,
// and a digest by which members compare their transfers.
#ifndef GRADSYNC_CLIENT_TRANSPORT_SUPPORT_FLAT_ARRAY_H_
#define GRADSYNC_CLIENT_TRANSPORT_SUPPORT_FLAT_ARRAY_H_

#include <cstdint>

#include "client/transport/transport.h"

namespace gradsync::internal {

// A hash of the kind, dtype, count and root of `transfer`. Members compare digests to notice that
// they have started different transfers.
std::uint64_t DigestOf(const Transfer& transfer);

// The length of the whole flat array of `transfer` in a group of `size` members, in elements and in
// bytes. Only for an all-gather is that more than `transfer.count` elements.
std::int64_t ResultCount(const Transfer& transfer, int size);
std::int64_t ResultBytes(const Transfer& transfer, int size);

// The offset in bytes at which `member` packs its sources into the flat array. It is zero except in
// an all-gather.
std::int64_t ContributionOffset(const Transfer& transfer, int member);

inline std::int64_t DivideRoundingUp(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_SUPPORT_FLAT_ARRAY_H_
