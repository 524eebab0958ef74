#include "client/transport/host/fingerprint.h"

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "client/transport/host/rows.h"
#include "client/transport/support/scaling.h"

namespace gradsync::internal {
namespace {

// Returns +1 or -1, pseudo-randomly by `position`, and the same on every rank.
double SignAt(std::uint64_t position) {
  constexpr std::uint64_t kMultiplier = 0x9e3779b97f4a7c15;
  std::uint64_t hash = position * kMultiplier;
  hash = (hash ^ (hash >> 32U)) * kMultiplier;
  return 1.0 - static_cast<double>(static_cast<int>(hash >> 63U) * 2);
}

// Calls `visit(position, value)` for each scalar of `tensor`. A complex element is two scalars.
// Does nothing unless `dtype` is floating-point or complex.
template <typename Visitor>
void ForEachNumber(DType dtype, const Segment& tensor, const Visitor& visit) {
  if (tensor.count == 0) return;
  const int parts = ScalarsPerElement(dtype);
  const auto walk = [&]<typename Scaling>(Scaling /*scaling*/) {
    using T = typename Scaling::Scalar;
    if constexpr (std::is_same_v<Scaling, Multiply<T>>) {
      ForEachRow(tensor, tensor.offset, tensor.offset + tensor.count, [&](const Row& row) {
        for (int part = 0; part < parts; ++part) {
          const T* const from = static_cast<const T*>(tensor.data) + (row.in_tensor * parts) + part;
          for (std::int64_t i = 0; i < row.count; ++i) {
            visit(((row.in_flat + i) * parts) + part, Widen(from[i * row.stride * parts]));
          }
        }
      });
    }
  };
  VisitScaling(dtype, 1, walk, /*as_numbers=*/true);
}

}  // namespace

TensorFingerprint FingerprintOnHost(DType dtype, const Segment& tensor) {
  double projection = 0;
  double squares = 0;
  ForEachNumber(dtype, tensor, [&](std::int64_t position, double value) {
    projection += SignAt(position) * value;
    squares += value * value;
  });
  return {projection, std::sqrt(squares)};
}

bool IsFiniteOnHost(DType dtype, const Segment& tensor) {
  bool finite = true;
  ForEachNumber(dtype, tensor,
                [&](std::int64_t /*position*/, double value) { finite &= std::isfinite(value); });
  return finite;
}

}  // namespace gradsync::internal
