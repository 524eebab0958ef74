// What one GPU thread does in the pack and unpack kernels. The host's compiler builds this file
// too, so that the index arithmetic can be tested without a GPU.
#ifndef GRADSYNC_CLIENT_TRANSPORT_GPU_KERNEL_H_
#define GRADSYNC_CLIENT_TRANSPORT_GPU_KERNEL_H_

#include <cstdint>
#include <type_traits>

#include "client/transport/support/scalar.h"

namespace gradsync::internal {

// One block of threads copies one *tile*: up to kTileBytes of the flat array, all within one
// segment. Where alignment allows, a thread loads and stores kVectorBytes at a time.
inline constexpr int kThreadsPerTile = 256;
inline constexpr int kTileBytes = 16 << 10;
inline constexpr int kVectorBytes = 16;

enum class CopyDirection : std::uint8_t { kPack, kUnpack };

// A Segment as the kernels read it. It counts scalars instead of elements: the two parts of a
// complex number become one more dimension.
struct KernelSegment {
  void* data;
  std::int64_t offset;
  std::int64_t count;              // Positive.
  std::int64_t first_tile;         // The number of tiles in the segments before this one.
  std::int64_t dims;               // Zero means that the tensor is contiguous.
  std::int64_t first_dim;          // Where this segment's entries begin in KernelArguments::dims.
  std::uint32_t* non_finite_flag;  // In pinned memory, or null.
};

struct KernelDim {
  std::int64_t size;
  std::int64_t stride;
};

// The arguments of a pack or unpack kernel. All pointers are addresses that the GPU can use.
struct KernelArguments {
  const KernelSegment* segments;
  std::int64_t segment_count;
  const KernelDim* dims;  // The dimensions of all segments, innermost first within each.
  void* flat;
  std::uint32_t mark;  // See Transfer::mark.
};

template <typename T>
struct alignas(kVectorBytes) KernelVector {
  static constexpr int kLanes = kVectorBytes / sizeof(T);
  T lanes[kLanes];  // NOLINT(modernize-avoid-c-arrays): std::array is not device code.
};

// Finds the segment that `tile` belongs to, by binary search.
GRADSYNC_HOST_DEVICE inline const KernelSegment& SegmentOfTile(const KernelArguments& arguments,
                                                               std::int64_t tile) {
  std::int64_t low = 0;
  std::int64_t high = arguments.segment_count;
  while (high - low > 1) {
    const std::int64_t middle = (low + high) / 2;
    (arguments.segments[middle].first_tile <= tile ? low : high) = middle;
  }
  return arguments.segments[low];
}

// Returns the offset from the tensor's data of the segment's scalar number `index`, in scalars.
GRADSYNC_HOST_DEVICE inline std::int64_t PositionInTensor(const KernelSegment& segment,
                                                          const KernelDim* dims,
                                                          std::int64_t index) {
  if (segment.dims == 0) return index;
  const KernelDim* dim = dims + segment.first_dim;
  std::int64_t position = 0;
  for (const KernelDim* const outermost = dim + segment.dims - 1; dim != outermost; ++dim) {
    position += index % dim->size * dim->stride;
    index /= dim->size;
  }
  return position + (index * dim->stride);
}

// The scalars of one tile: `count` of the segment's, starting at its scalar number `first`. `flat`
// points to the first of them in the flat array.
template <typename T>
struct KernelTile {
  KernelSegment segment;
  std::int64_t first;
  int count;
  T* flat;
};

template <typename T>
GRADSYNC_HOST_DEVICE KernelTile<T> LocateTile(const KernelArguments& arguments, std::int64_t tile) {
  constexpr std::int64_t kTileScalars = kTileBytes / sizeof(T);
  const KernelSegment segment = SegmentOfTile(arguments, tile);
  const std::int64_t first = (tile - segment.first_tile) * kTileScalars;
  const std::int64_t rest = segment.count - first;
  return {segment, first, static_cast<int>(rest < kTileScalars ? rest : kTileScalars),
          static_cast<T*>(arguments.flat) + segment.offset + first};
}

// Copies this thread's share of `count` vectors. It loads the whole share before it stores any of
// it, so that several loads are in flight at once.
template <typename Scaling, typename Check, typename Vector>
GRADSYNC_HOST_DEVICE void CopyVectors(Scaling scaling, Check& check, const Vector* from, Vector* to,
                                      int count, int thread) {
  constexpr int kPerThread = kTileBytes / kVectorBytes / kThreadsPerTile;
  Vector loaded[kPerThread] = {};  // NOLINT(modernize-avoid-c-arrays)
  for (int i = 0; i < kPerThread; ++i) {
    const int index = thread + (i * kThreadsPerTile);
    if (index < count) loaded[i] = from[index];
  }
  for (int i = 0; i < kPerThread; ++i) {
    const int index = thread + (i * kThreadsPerTile);
    for (int lane = 0; lane < Vector::kLanes; ++lane) {
      check.See(loaded[i].lanes[lane]);
      loaded[i].lanes[lane] = scaling(loaded[i].lanes[lane]);
    }
    if (index < count) to[index] = loaded[i];
  }
}

// Several threads may race here, but they all store the same mark. This is called only for a value
// that is not finite, so a healthy step never makes the GPU touch the flag in host memory.
GRADSYNC_HOST_DEVICE inline void SetNonFiniteFlag(const KernelSegment& segment,
                                                  std::uint32_t mark) {
  volatile std::uint32_t* const flag = segment.non_finite_flag;
  if (flag != nullptr && *flag == 0) *flag = mark;
}

// Copies the scalars of `tile` that fall to `thread`, which is less than kThreadsPerTile.
template <CopyDirection kDirection, typename Scaling>
GRADSYNC_HOST_DEVICE void CopyTile(const KernelArguments& arguments, Scaling scaling,
                                   std::int64_t tile, int thread) {
  using T = typename Scaling::Scalar;
  using Vector = KernelVector<T>;
  constexpr bool kPack = kDirection == CopyDirection::kPack;

  const KernelTile<T> located = LocateTile<T>(arguments, tile);
  const auto& [segment, first, count, flat] = located;
  T* const tensor = static_cast<T*>(segment.data);
  const auto in_tensor = [&](int i) -> T& {
    return tensor[PositionInTensor(located.segment, arguments.dims, located.first + i)];
  };

  if (kPack && tensor == nullptr) {
    for (int i = thread; i < count; i += kThreadsPerTile) flat[i] = T{};
    return;
  }

  // A tensor that lies in a borrowed flat array, and needs no scaling, is in position already.
  if (std::is_same_v<Scaling, KeepBits<T>> && segment.dims == 0 && tensor + first == flat) return;

  FiniteCheck<std::conditional_t<kPack, Scaling, void>> check;
  // The scalars from `head` to `tail` are copied as vectors, and the rest one by one. Vectors are
  // possible only if the tensor and the flat array are misaligned by the same amount.
  int head = 0;
  int tail = 0;
  const auto misalignment = [](const T* pointer) {
    return static_cast<int>(reinterpret_cast<std::uintptr_t>(pointer) % kVectorBytes / sizeof(T));
  };
  if (segment.dims == 0 && count >= Vector::kLanes &&
      misalignment(flat) == misalignment(tensor + first)) {
    head = (Vector::kLanes - misalignment(flat)) % Vector::kLanes;
    const int vectors = (count - head) / Vector::kLanes;
    tail = head + (vectors * Vector::kLanes);
    auto* const flat_vectors = reinterpret_cast<Vector*>(flat + head);
    auto* const tensor_vectors = reinterpret_cast<Vector*>(tensor + first + head);
    CopyVectors(scaling, check, kPack ? tensor_vectors : flat_vectors,
                kPack ? flat_vectors : tensor_vectors, vectors, thread);
  }
  for (int n = thread; n < count - (tail - head); n += kThreadsPerTile) {
    const int i = n < head ? n : n + (tail - head);
    if constexpr (kPack) {
      const T value = in_tensor(i);
      check.See(value);
      flat[i] = scaling(value);
    } else {
      in_tensor(i) = scaling(flat[i]);
    }
  }
  if (check.failed()) SetNonFiniteFlag(segment, arguments.mark);
}

// Converts between one vector of 16-bit values in the flat array and the two vectors of float32
// values at `wide`.
template <bool kPack, typename T, typename Check>
GRADSYNC_HOST_DEVICE void ConvertVector(Narrowing<T> narrowing, Check& check,
                                        KernelVector<float>* wide, KernelVector<T>& flat) {
  constexpr int kHalf = KernelVector<float>::kLanes;
  KernelVector<T> narrow = {};
  KernelVector<float> low = {};
  KernelVector<float> high = {};
  if constexpr (kPack) {
    low = wide[0];
    high = wide[1];
    for (int lane = 0; lane < kHalf; ++lane) {
      check.See(narrow.lanes[lane] = narrowing(low.lanes[lane]));
      check.See(narrow.lanes[kHalf + lane] = narrowing(high.lanes[lane]));
    }
    flat = narrow;
  } else {
    narrow = flat;
    for (int lane = 0; lane < kHalf; ++lane) {
      low.lanes[lane] = narrowing(narrow.lanes[lane]);
      high.lanes[lane] = narrowing(narrow.lanes[kHalf + lane]);
    }
    wide[0] = low;
    wide[1] = high;
  }
}

// CopyTile() for a narrowed transfer, whose tensors are float32. A finite value that overflows `T`
// also sets the non-finite flag.
template <CopyDirection kDirection, typename T>
GRADSYNC_HOST_DEVICE void CopyTile(const KernelArguments& arguments, Narrowing<T> narrowing,
                                   std::int64_t tile, int thread) {
  using Vector = KernelVector<T>;
  constexpr bool kPack = kDirection == CopyDirection::kPack;

  const auto [segment, first, count, flat] = LocateTile<T>(arguments, tile);
  auto* const tensor = static_cast<float*>(segment.data);
  if (tensor == nullptr) {
    for (int i = thread; i < count; i += kThreadsPerTile) flat[i] = T{};
    return;
  }

  const auto addresses =
      reinterpret_cast<std::uintptr_t>(flat) | reinterpret_cast<std::uintptr_t>(tensor);
  const bool is_aligned = segment.dims == 0 && addresses % kVectorBytes == 0;
  const int vectors = is_aligned ? count / Vector::kLanes : 0;
  FiniteCheck<Multiply<T>> check;
  for (int i = thread; i < vectors; i += kThreadsPerTile) {
    ConvertVector<kPack>(
        narrowing, check,
        reinterpret_cast<KernelVector<float>*>(tensor + first) + (2 * std::int64_t{i}),
        reinterpret_cast<Vector*>(flat)[i]);
  }
  for (int i = (vectors * Vector::kLanes) + thread; i < count; i += kThreadsPerTile) {
    float& value = tensor[PositionInTensor(segment, arguments.dims, first + i)];
    if constexpr (kPack) {
      check.See(flat[i] = narrowing(value));
    } else {
      value = narrowing(flat[i]);
    }
  }
  if (check.failed()) SetNonFiniteFlag(segment, arguments.mark);
}

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_GPU_KERNEL_H_
