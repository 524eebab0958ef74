#include "client/transport/support/flat_array.h"

namespace gradsync::internal {

std::uint64_t DigestOf(const Transfer& transfer) {
  constexpr std::uint64_t kLargePrime = 0x100000001b3;
  auto digest = static_cast<std::uint64_t>(transfer.count);
  const int root = transfer.kind == Transfer::Kind::kBroadcast ? transfer.root : 0;
  for (const int field :
       {static_cast<int>(transfer.kind), static_cast<int>(transfer.dtype), root}) {
    digest = (digest * kLargePrime) + field;
  }
  return digest;
}

std::int64_t ResultCount(const Transfer& transfer, int size) {
  return transfer.kind == Transfer::Kind::kAllGather ? transfer.count * size : transfer.count;
}

std::int64_t ResultBytes(const Transfer& transfer, int size) {
  return ResultCount(transfer, size) * SizeOf(transfer.dtype);
}

std::int64_t ContributionOffset(const Transfer& transfer, int member) {
  if (transfer.kind != Transfer::Kind::kAllGather) return 0;
  return transfer.count * member * SizeOf(transfer.dtype);
}

}  // namespace gradsync::internal
