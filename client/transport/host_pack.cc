#include "client/transport/host_pack.h"

#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "client/transport/scaling.h"

namespace gradsync::internal {
namespace {

template <typename Scaling, typename T>
void CopyContiguous(Scaling scaling, const T* __restrict from, T* __restrict to,
                    std::int64_t scalars) {
  if constexpr (std::is_same_v<Scaling, KeepBits<T>>) {
    std::memcpy(to, from, scalars * sizeof(T));
  } else {
    for (std::int64_t i = 0; i < scalars; ++i) to[i] = scaling(from[i]);
  }
}

// Copies `count` elements of `parts` scalars each. Strides are in elements.
template <typename Scaling, typename T>
void CopyRow(Scaling scaling, int parts, const T* from, std::int64_t from_stride, T* to,
             std::int64_t to_stride, std::int64_t count) {
  if (from_stride == 1 && to_stride == 1) return CopyContiguous(scaling, from, to, count * parts);
  for (int part = 0; part < parts; ++part) {
    for (std::int64_t i = 0; i < count; ++i) {
      to[(i * to_stride * parts) + part] = scaling(from[(i * from_stride * parts) + part]);
    }
  }
}

// A stretch along a tensor's innermost dimension, in elements.
struct Row {
  std::int64_t in_tensor;
  std::int64_t in_flat;
  std::int64_t count;
  std::int64_t stride;
};

template <typename Visitor>
void ForEachRow(const Segment& segment, const Visitor& visit) {
  const Layout& layout = segment.layout;
  if (layout.dims == 0) return visit(Row{0, segment.offset, segment.count, 1});
  const int inner = layout.dims - 1;
  std::array<std::int64_t, Layout::kMaxDims> index = {};
  for (Row row{0, segment.offset, layout.sizes[inner], layout.strides[inner]};
       row.in_flat < segment.offset + segment.count; row.in_flat += row.count) {
    visit(row);
    for (int dim = inner - 1; dim >= 0; --dim) {
      row.in_tensor += layout.strides[dim];
      if (++index[dim] < layout.sizes[dim]) break;
      row.in_tensor -= layout.sizes[dim] * layout.strides[dim];
      index[dim] = 0;
    }
  }
}

}  // namespace

void PackOnHost(DType dtype, std::span<const Segment> sources, double scale, void* flat) {
  const int parts = ScalarsPerElement(dtype);
  VisitScaling(dtype, scale, [&]<typename Scaling>(Scaling scaling) {
    using T = typename Scaling::Scalar;
    T* const to = static_cast<T*>(flat);
    for (const Segment& source : sources) {
      if (source.count == 0) continue;
      const T* const from = static_cast<const T*>(source.data);
      if (from == nullptr) {
        std::memset(to + (source.offset * parts), 0, source.count * parts * sizeof(T));
        continue;
      }
      ForEachRow(source, [&](const Row& row) {
        CopyRow(scaling, parts, from + (row.in_tensor * parts), row.stride,
                to + (row.in_flat * parts), 1, row.count);
      });
    }
  });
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
        CopyRow(scaling, parts, from + (row.in_flat * parts), 1, to + (row.in_tensor * parts),
                row.stride, row.count);
      });
    }
  });
}

}  // namespace gradsync::internal
