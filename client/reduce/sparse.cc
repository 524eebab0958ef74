#include "client/reduce/sparse.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "client/reduce/tensors.h"

namespace gradsync::internal {
namespace {

void* Advance(void* data, std::int64_t bytes) {
  return data == nullptr ? nullptr : static_cast<std::byte*>(data) + bytes;
}

}  // namespace

absl::Status GatherRows(GroupTransport& transport, const v1::TensorSpec& parameter,
                        const v1::SparseExchange& exchange, int member, const SparseRows& rows,
                        Stream stream) {
  const std::vector<std::int64_t> counts(exchange.rows().begin(), exchange.rows().end());
  const std::int64_t coordinate_bytes =
      std::int64_t{exchange.sparse_dims()} * SizeOf(DType::kInt64);
  const std::int64_t value_bytes =
      ElementCount(SizesOf(parameter.shape()).subspan(exchange.sparse_dims())) *
      SizeOf(DTypeOf(parameter));

  // An all-gather needs blocks of one size. Each member's block holds its coordinates and then its
  // values, both padded to the length of the member with the most rows.
  const std::int64_t most = std::ranges::max(counts);
  const std::int64_t values_at = Aligned(most * coordinate_bytes, 1);
  const std::int64_t block = Aligned(values_at + (most * value_bytes), 1);

  const std::array<Segment, 2> sources = {{
      {rows.coordinates, 0, counts[member] * coordinate_bytes},
      {rows.values, values_at, counts[member] * value_bytes},
  }};
  std::vector<Segment> destinations;
  std::int64_t offset = 0;
  std::int64_t earlier = 0;
  for (const std::int64_t count : counts) {
    destinations.push_back({Advance(rows.gathered_coordinates, earlier * coordinate_bytes), offset,
                            count * coordinate_bytes});
    destinations.push_back({Advance(rows.gathered_values, earlier * value_bytes),
                            offset + values_at, count * value_bytes});
    offset += block;
    earlier += count;
  }
  return transport.Run({.kind = Transfer::Kind::kAllGather, .count = block},
                       {sources, destinations}, stream);
}

}  // namespace gradsync::internal
