#include "client/transport/host_pack.h"

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "client/transport/host_rows.h"
#include "client/transport/scaling.h"

namespace gradsync::internal {
namespace {

// The copies return whether their `Check` failed.
template <typename Check, typename Scaling, typename T>
bool CopyContiguous(Scaling scaling, const T* __restrict from, T* __restrict to,
                    std::int64_t scalars) {
  Check check;
  if constexpr (std::is_same_v<Scaling, KeepBits<T>>) {
    std::memcpy(to, from, scalars * sizeof(T));
  } else {
    for (std::int64_t i = 0; i < scalars; ++i) {
      check.See(from[i]);
      to[i] = scaling(from[i]);
    }
  }
  return check.failed();
}

template <typename Check, typename Scaling, typename T>
bool ScaleInPlace(Scaling scaling, T* values, std::int64_t scalars) {
  Check check;
  for (std::int64_t i = 0; !std::is_same_v<Scaling, KeepBits<T>> && i < scalars; ++i) {
    check.See(values[i]);
    values[i] = scaling(values[i]);
  }
  return check.failed();
}

// Copies `count` elements of `parts` scalars each. Strides are in elements.
template <typename Check, typename Scaling, typename T>
bool CopyRow(Scaling scaling, int parts, const T* from, std::int64_t from_stride, T* to,
             std::int64_t to_stride, std::int64_t count) {
  if (from_stride == 1 && to_stride == 1) {
    return from == to ? ScaleInPlace<Check>(scaling, to, count * parts)
                      : CopyContiguous<Check>(scaling, from, to, count * parts);
  }
  Check check;
  for (int part = 0; part < parts; ++part) {
    for (std::int64_t i = 0; i < count; ++i) {
      const T value = from[(i * from_stride * parts) + part];
      check.See(value);
      to[(i * to_stride * parts) + part] = scaling(value);
    }
  }
  return check.failed();
}

}  // namespace

void PackOnHost(DType dtype, std::span<const Segment> sources, double scale, void* flat,
                std::uint32_t mark) {
  const int parts = ScalarsPerElement(dtype);
  const auto pack = [&]<typename Scaling>(Scaling scaling) {
    using T = typename Scaling::Scalar;
    T* const to = static_cast<T*>(flat);
    for (const Segment& source : sources) {
      if (source.count == 0) continue;
      const T* const from = static_cast<const T*>(source.data);
      if (from == nullptr) {
        std::memset(to + (source.offset * parts), 0, source.count * parts * sizeof(T));
        continue;
      }
      bool failed = false;
      ForEachRow(source, [&](const Row& row) {
        failed |=
            CopyRow<FiniteCheck<Scaling>>(scaling, parts, from + (row.in_tensor * parts),
                                          row.stride, to + (row.in_flat * parts), 1, row.count);
      });
      if (failed && source.alarm != nullptr && *source.alarm == 0) *source.alarm = mark;
    }
  };
  VisitScaling(dtype, scale, pack, /*as_numbers=*/mark != 0);
}

void UnpackOnHost(DType dtype, const void* flat, double scale,
                  std::span<const Segment> destinations) {
  const int parts = ScalarsPerElement(dtype);
  VisitScaling(dtype, scale, [&]<typename Scaling>(Scaling scaling) {
    using T = typename Scaling::Scalar;
    const T* const from = static_cast<const T*>(flat);
    for (const Segment& destination : destinations) {
      T* const to = static_cast<T*>(destination.data);
      if (destination.count == 0 || to == nullptr) continue;
      ForEachRow(destination, [&](const Row& row) {
        CopyRow<FiniteCheck<void>>(scaling, parts, from + (row.in_flat * parts), 1,
                                   to + (row.in_tensor * parts), row.stride, row.count);
      });
    }
  });
}

}  // namespace gradsync::internal
