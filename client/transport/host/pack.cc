#include "client/transport/host/pack.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "client/transport/host/rows.h"
#include "client/transport/host/vector.h"
#include "client/transport/support/scaling.h"

namespace gradsync::internal {
namespace {

constexpr std::int64_t kBlockElements = 256;
constexpr std::int64_t kLargestElementBytes = 16;

template <std::size_t kBytes>
void CopyEach(const std::byte* from, std::int64_t from_step, std::byte* to, std::int64_t to_step,
              std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    std::memcpy(to + (i * to_step), from + (i * from_step), kBytes);
  }
}

// Copies `count` elements without changing them. Strides are in elements.
void CopyStrided(int element_bytes, const std::byte* from, std::int64_t from_stride, std::byte* to,
                 std::int64_t to_stride, std::int64_t count) {
  constexpr std::array kBySize = {CopyEach<1>, CopyEach<2>, CopyEach<4>, CopyEach<8>, CopyEach<16>};
  kBySize[std::countr_zero(static_cast<unsigned>(element_bytes))](
      from, from_stride * element_bytes, to, to_stride * element_bytes, count);
}

// Copies elements from one array to another, multiplied by `scale` and converted to the dtype `to`.
//
// Each copy returns false if it stored NaN or infinity. A copy that needs no arithmetic moves bits
// without looking at them and returns true, unless `as_numbers` forces the arithmetic.
class Copier {
 public:
  Copier(DType from, DType to, double scale, bool as_numbers)
      : from_(from),
        to_(to),
        scale_(scale),
        keeps_bits_(!IsDifferentiable(to) || (from == to && scale == 1 && !as_numbers)) {}

  bool Contiguous(const std::byte* from, std::byte* to, std::int64_t count) const {
    if (!keeps_bits_) {
      return ScaleVectors(ScalarTypeOf(from_), from, scale_, ScalarTypeOf(to_), to,
                          count * ScalarsPerElement(to_));
    }
    if (from != to) CopyBytes(from, to, count * SizeOf(to_));
    return true;
  }

  // At most one of the two strides may differ from 1. The strided side is copied through a small
  // contiguous block, so that the arithmetic is still vectorised.
  bool Strided(const std::byte* from, std::int64_t from_stride, std::byte* to,
               std::int64_t to_stride, std::int64_t count) const {
    if (from_stride == 1 && to_stride == 1) return Contiguous(from, to, count);
    alignas(kLargestElementBytes) std::array<std::byte, kBlockElements * kLargestElementBytes>
        block;
    bool finite = true;
    for (std::int64_t done = 0; done < count; done += kBlockElements) {
      const std::int64_t length = std::min(kBlockElements, count - done);
      const std::byte* const next_from = from + (done * from_stride * SizeOf(from_));
      std::byte* const next_to = to + (done * to_stride * SizeOf(to_));
      if (from_stride != 1) {
        CopyStrided(SizeOf(from_), next_from, from_stride, block.data(), 1, length);
        finite &= Contiguous(block.data(), next_to, length);
      } else {
        finite &= Contiguous(next_from, block.data(), length);
        CopyStrided(SizeOf(to_), block.data(), 1, next_to, to_stride, length);
      }
    }
    return finite;
  }

 private:
  const DType from_;
  const DType to_;
  const double scale_;
  const bool keeps_bits_;
};

void SetNonFiniteFlag(const Segment& source, std::uint32_t mark) {
  if (source.non_finite_flag != nullptr && *source.non_finite_flag == 0)
    *source.non_finite_flag = mark;
}

// Calls `visit(segment, begin, end)` for each segment that overlaps `window`. The overlap runs from
// element `begin` of the flat array to just before `end`.
template <typename Visitor>
void ForEachPart(std::span<const Segment> segments, const Window& window, const Visitor& visit) {
  for (const Segment& segment : segments) {
    if (segment.count == 0) continue;
    if (segment.offset >= window.end) return;
    const std::int64_t begin = std::max(segment.offset, window.begin);
    const std::int64_t end = std::min(segment.offset + segment.count, window.end);
    if (begin < end) visit(segment, begin, end);
  }
}

}  // namespace

void PackOnHost(DType dtype, std::span<const Segment> sources, double scale, void* flat,
                std::uint32_t mark, const Window& window) {
  const DType tensor_dtype = window.narrowed ? DType::kFloat32 : dtype;
  const Copier copier(tensor_dtype, dtype, scale, /*as_numbers=*/mark != 0);
  const auto in_flat = [&](std::int64_t element) {
    return static_cast<std::byte*>(flat) + ((element - window.begin) * SizeOf(dtype));
  };
  ForEachPart(sources, window, [&](const Segment& source, std::int64_t begin, std::int64_t end) {
    const auto* const from = static_cast<const std::byte*>(source.data);
    if (from == nullptr) {
      std::memset(in_flat(begin), 0, (end - begin) * SizeOf(dtype));
      return;
    }
    bool finite = true;
    ForEachRow(source, begin, end, [&](const Row& row) {
      finite &= copier.Strided(from + (row.in_tensor * SizeOf(tensor_dtype)), row.stride,
                               in_flat(row.in_flat), 1, row.count);
    });
    if (!finite) SetNonFiniteFlag(source, mark);
  });
}

void UnpackOnHost(DType dtype, const void* flat, double scale,
                  std::span<const Segment> destinations, const Window& window) {
  const DType tensor_dtype = window.narrowed ? DType::kFloat32 : dtype;
  const Copier copier(dtype, tensor_dtype, scale, /*as_numbers=*/false);
  ForEachPart(
      destinations, window, [&](const Segment& destination, std::int64_t begin, std::int64_t end) {
        auto* const to = static_cast<std::byte*>(destination.data);
        if (to == nullptr) return;
        ForEachRow(destination, begin, end, [&](const Row& row) {
          const std::int64_t at = (row.in_flat - window.begin) * SizeOf(dtype);
          copier.Strided(static_cast<const std::byte*>(flat) + at, 1,
                         to + (row.in_tensor * SizeOf(tensor_dtype)), row.stride, row.count);
        });
      });
}

void FusedSumOnHost(std::span<const Segment> sources, std::span<const Segment> destinations,
                    double scale, void* flat, void* scratch, std::uint32_t mark,
                    const Window& window) {
  ForEachPart(sources, window, [&](const Segment& source, std::int64_t begin, std::int64_t end) {
    const Segment& destination = destinations[&source - sources.data()];
    float* const sums = static_cast<float*>(flat) + (begin - window.begin);
    if (source.data != nullptr && source.data == destination.data && source.layout.dims == 0 &&
        destination.layout.dims == 0) {
      float* const values = static_cast<float*>(source.data) + (begin - source.offset);
      if (!FusedSumVectors(values, scale, sums, end - begin)) SetNonFiniteFlag(source, mark);
      return;
    }
    if (source.data != nullptr) {
      PackOnHost(DType::kFloat32, {&source, 1}, scale, scratch, mark, {begin, end});
      AddVectors(DType::kFloat32, scratch, sums, end - begin);
    }
    UnpackOnHost(DType::kFloat32, sums, 1, {&destination, 1}, {begin, end});
  });
}

}  // namespace gradsync::internal
