#include "client/transport/host/vector.h"

// CMakeLists.txt names this file to give it flags, and CMake ignores a name that matches no file.
#ifndef HWY_DISABLED_TARGETS
#error "this file was compiled without the options that CMakeLists.txt sets for it"
#endif

#include <hwy/cache_control.h>

#include <cmath>
#include <cstring>
#include <type_traits>

#include "client/transport/support/scalar.h"

// Highway includes this file again for each instruction set, and compiles each copy into its own
// HWY_NAMESPACE. The part under HWY_ONCE picks the best copy at run time.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "client/transport/host/vector.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace gradsync::internal::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Highway's descriptor of a full vector of the type in which arithmetic on `T` is done.
template <typename T>
using Tag = hn::ScalableTag<decltype(Widen(T{}))>;

// Whether to use vector instructions for `T`. Highway's emulation of float16 does not round to
// nearest, so float16 uses the scalar code except on x86 with AVX2 or better.
template <typename T>
constexpr bool kHasVectors =
    !std::is_same_v<T, Float16> || (HWY_ARCH_X86 != 0 && HWY_TARGET <= HWY_AVX2);

// Returns `address` plus `bytes`. The sum is done on integers, because the result may lie past the
// end of the array, where pointer arithmetic is undefined.
HWY_INLINE const char* Beyond(const void* address, std::uintptr_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<const char*>(reinterpret_cast<std::uintptr_t>(address) + bytes);
}

// Prefetches by hand, because the processor's own prefetching stops at each page boundary, and is
// slow to fetch cache lines that another core has written.
HWY_INLINE void PrefetchToRead(const void* address) { hwy::Prefetch(Beyond(address, 2048)); }

// Fetches a cache line from another core with the right to write it. That takes one round trip
// between the cores, where a read followed by a write would take two.
HWY_INLINE void PrefetchToWrite(const void* address) {
  const char* const ahead = Beyond(address, 1024);
#if HWY_ARCH_X86_64  // On x86 the builtin prefetches only for reading, unless built with -mprfchw.
  asm volatile("prefetchw (%0)" : : "r"(ahead));
#else
  __builtin_prefetch(ahead, /*rw=*/1);
#endif
}

template <typename T>
HWY_INLINE auto Load(const T* from) {
  const Tag<T> wide;
  if constexpr (std::is_same_v<T, Float16>) {
    const hn::Rebind<hwy::float16_t, Tag<T>> half;
    return hn::PromoteTo(wide, hn::LoadU(half, reinterpret_cast<const hwy::float16_t*>(from)));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const hn::Rebind<std::uint16_t, Tag<T>> half;
    const auto bits = hn::PromoteTo(hn::RebindToUnsigned<Tag<T>>(), hn::LoadU(half, &from->bits));
    return hn::BitCast(wide, hn::ShiftLeft<16>(bits));
  } else {
    return hn::LoadU(wide, from);
  }
}

template <typename T>
HWY_INLINE void Store(hn::Vec<Tag<T>> values, T* to) {
  if constexpr (std::is_same_v<T, Float16>) {
    const hn::Rebind<hwy::float16_t, Tag<T>> half;
    hn::StoreU(hn::DemoteTo(half, values), half, reinterpret_cast<hwy::float16_t*>(to));
  } else if constexpr (std::is_same_v<T, BFloat16>) {  // Round by hand: Highway truncates.
    const hn::RebindToUnsigned<Tag<T>> words;
    const hn::Rebind<std::uint16_t, Tag<T>> half;
    const auto bits = hn::BitCast(words, values);
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
    const auto rounded = hn::IfThenElse(hn::RebindMask(words, hn::IsNaN(values)),
                                        hn::Or(bits, hn::Set(words, 0x400000)),
                                        hn::Add(hn::Add(bits, odd), hn::Set(words, 0x7fff)));
    const auto upper = hn::BitCast(hn::RebindToSigned<Tag<T>>(), hn::ShiftRight<16>(rounded));
    hn::StoreU(hn::DemoteTo(half, upper), half, &to->bits);
  } else {
    hn::StoreU(values, Tag<T>(), to);
  }
}

// The smallest magnitude that becomes infinity when rounded to `T`.
template <typename T>
constexpr double kOverflow = HUGE_VAL;
template <>
constexpr double kOverflow<Float16> = 65520;
template <>
constexpr double kOverflow<BFloat16> = 0x1.ffp127;

template <typename From, typename To>
bool ScaleAs(const From* from, double scale, To* to, std::int64_t count) {
  using Wide = decltype(Widen(To{}));
  const auto factor = static_cast<Wide>(scale);
  const auto overflow = static_cast<Wide>(kOverflow<To>);
  bool finite = true;
  std::int64_t i = 0;
  if constexpr (kHasVectors<From> && kHasVectors<To>) {
    const Tag<To> wide;
    const auto lanes = static_cast<std::int64_t>(hn::Lanes(wide));
    auto fits = hn::FirstN(wide, lanes);
    for (; i + lanes <= count; i += lanes) {
      PrefetchToRead(from + i);
      const auto values = hn::Mul(Load(from + i), hn::Set(wide, factor));
      fits = hn::And(fits, hn::Lt(hn::Abs(values), hn::Set(wide, overflow)));
      Store(values, to + i);
    }
    finite = hn::AllTrue(wide, fits);
  }
  for (; i < count; ++i) {
    const Wide value = Widen(from[i]) * factor;
    finite &= std::abs(value) < overflow;
    Narrow(value, to[i]);
  }
  return finite;
}

template <typename T>
void AddAs(const T* operand, T* sum, std::int64_t count) {
  std::int64_t i = 0;
  if constexpr (kHasVectors<T>) {
    const auto lanes = static_cast<std::int64_t>(hn::Lanes(Tag<T>()));
    for (; i + lanes <= count; i += lanes) {
      PrefetchToRead(operand + i);
      PrefetchToWrite(sum + i);
      Store(hn::Add(Load(sum + i), Load(operand + i)), sum + i);
    }
  }
  for (; i < count; ++i) Narrow(Widen(sum[i]) + Widen(operand[i]), sum[i]);
}

template <typename From, typename To>
bool ScaleUntyped(const void* from, double scale, void* to, std::int64_t count) {
  return ScaleAs(static_cast<const From*>(from), scale, static_cast<To*>(to), count);
}

bool ScaleAll(DType from_type, const void* from, double scale, DType to_type, void* to,
              std::int64_t count) {
  auto* kernel = ScaleUntyped<float, float>;
  const bool widens = to_type == DType::kFloat32;
  if (from_type == DType::kFloat64) {
    kernel = ScaleUntyped<double, double>;
  } else if (from_type == DType::kFloat16) {
    kernel = widens ? ScaleUntyped<Float16, float> : ScaleUntyped<Float16, Float16>;
  } else if (from_type == DType::kBFloat16) {
    kernel = widens ? ScaleUntyped<BFloat16, float> : ScaleUntyped<BFloat16, BFloat16>;
  } else if (to_type == DType::kFloat16) {
    kernel = ScaleUntyped<float, Float16>;
  } else if (to_type == DType::kBFloat16) {
    kernel = ScaleUntyped<float, BFloat16>;
  }
  return kernel(from, scale, to, count);
}

template <typename T>
void AddUntyped(const void* operand, void* sum, std::int64_t count) {
  AddAs(static_cast<const T*>(operand), static_cast<T*>(sum), count);
}

void AddAll(DType type, const void* operand, void* sum, std::int64_t count) {
  if (type == DType::kFloat16) return AddUntyped<Float16>(operand, sum, count);
  if (type == DType::kBFloat16) return AddUntyped<BFloat16>(operand, sum, count);
  if (type == DType::kFloat32) return AddUntyped<float>(operand, sum, count);
  AddUntyped<double>(operand, sum, count);
}

bool FusedSumAll(float* values, double scale, float* sums, std::int64_t count) {
  const Tag<float> wide;
  const auto lanes = static_cast<std::int64_t>(hn::Lanes(wide));
  auto fits = hn::FirstN(wide, lanes);
  std::int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    PrefetchToRead(values + i);
    PrefetchToWrite(sums + i);
    const auto scaled = hn::Mul(Load(values + i), hn::Set(wide, static_cast<float>(scale)));
    fits = hn::And(fits, hn::Lt(hn::Abs(scaled), hn::Set(wide, HUGE_VALF)));
    const auto sum = hn::Add(Load(sums + i), scaled);
    Store(sum, sums + i);
    Store(sum, values + i);
  }
  const bool rest_is_finite = ScaleAs(values + i, scale, values + i, count - i);
  for (; i < count; ++i) values[i] = sums[i] += values[i];
  return rest_is_finite && hn::AllTrue(wide, fits);
}

void CopyAll(const std::uint8_t* from, std::uint8_t* to, std::int64_t count) {
  const hn::ScalableTag<std::uint8_t> bytes;
  const auto lanes = static_cast<std::int64_t>(hn::Lanes(bytes));
  std::int64_t i = 0;
  for (; lanes > 1 && i + lanes <= count; i += lanes) {
    PrefetchToRead(from + i);
    hn::StoreU(hn::LoadU(bytes, from + i), bytes, to + i);
  }
  std::memcpy(to + i, from + i, count - i);
}

}  // namespace gradsync::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradsync::internal {

HWY_EXPORT(ScaleAll);
HWY_EXPORT(AddAll);
HWY_EXPORT(CopyAll);
HWY_EXPORT(FusedSumAll);

bool ScaleVectors(DType from_type, const void* from, double scale, DType to_type, void* to,
                  std::int64_t count) {
  return HWY_DYNAMIC_DISPATCH(ScaleAll)(from_type, from, scale, to_type, to, count);
}

void CopyBytes(const void* from, void* to, std::int64_t bytes) {
  HWY_DYNAMIC_DISPATCH(CopyAll)(static_cast<const std::uint8_t*>(from),
                                static_cast<std::uint8_t*>(to), bytes);
}

bool FusedSumVectors(float* values, double scale, float* sums, std::int64_t count) {
  return HWY_DYNAMIC_DISPATCH(FusedSumAll)(values, scale, sums, count);
}

void AddVectors(DType type, const void* operand, void* accumulator, std::int64_t count) {
  HWY_DYNAMIC_DISPATCH(AddAll)(type, operand, accumulator, count);
}

}  // namespace gradsync::internal
#endif
