// Arithmetic on single floating-point values, including float16 and bfloat16. The host's code and
// the CUDA kernels both use it, so that they give the same results.
#ifndef GRADSYNC_CLIENT_TRANSPORT_SUPPORT_SCALAR_H_
#define GRADSYNC_CLIENT_TRANSPORT_SUPPORT_SCALAR_H_

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define GRADSYNC_HOST_DEVICE __host__ __device__
#else
#include <algorithm>
#include <bit>
#define GRADSYNC_HOST_DEVICE
#endif

namespace gradsync::internal {

struct Float16 {
  std::uint16_t bits;
};

struct BFloat16 {
  std::uint16_t bits;
};

// Widen() converts a value exactly to the type in which arithmetic is done: double for double, and
// float for the rest. Narrow() converts back. It rounds to nearest even, and preserves NaN,
// infinity and subnormals.
#ifdef __CUDACC__
GRADSYNC_HOST_DEVICE inline float Widen(Float16 value) {
  return __half2float(__ushort_as_half(value.bits));
}
GRADSYNC_HOST_DEVICE inline void Narrow(float value, Float16& result) {
  result.bits = __half_as_ushort(__float2half_rn(value));
}
#else
// These compute every case and then select one, so that loops over them vectorise. The compiler's
// own _Float16 would call a library function for each value.
inline constexpr std::uint32_t kFloat16Rebias = (127U - 15U) << 23U;

inline float Widen(Float16 value) {
  const std::int32_t magnitude = value.bits & 0x7fff;
  const auto aligned = static_cast<std::uint32_t>(magnitude) << 13U;
  const auto subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  const std::uint32_t other =
      magnitude >= 0x7c00 ? aligned | 0x7f800000U : aligned + kFloat16Rebias;
  return std::bit_cast<float>((value.bits & 0x8000U) << 16U |
                              (magnitude < 0x400 ? subnormal : other));
}

inline void Narrow(float value, Float16& result) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  // The last place of 0.5 is float16's smallest value, so this addition does the rounding.
  const std::uint32_t subnormal =
      std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) -
      std::bit_cast<std::uint32_t>(0.5F);
  const std::uint32_t rounded =
      (magnitude - kFloat16Rebias + 0xfffU + ((magnitude >> 13U) & 1U)) >> 13U;
  const std::uint32_t other = magnitude > 0x7f800000U ? 0x7e00U : std::min(rounded, 0x7c00U);
  const bool is_subnormal = magnitude < std::bit_cast<std::uint32_t>(0x1p-14F);
  result.bits =
      static_cast<std::uint16_t>((bits >> 16U & 0x8000U) | (is_subnormal ? subnormal : other));
}
#endif

GRADSYNC_HOST_DEVICE inline float Widen(BFloat16 value) {
  const std::uint32_t bits = std::uint32_t{value.bits} << 16;
  float result = 0;
  std::memcpy(&result, &bits, sizeof(result));
  return result;
}

GRADSYNC_HOST_DEVICE inline void Narrow(float value, BFloat16& result) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof(bits));
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  const std::uint32_t quiet_nan = bits | 0x00400000U;
  const std::uint32_t rounded = bits + 0x7fffU + ((bits >> 16) & 1U);
  result.bits = static_cast<std::uint16_t>((is_nan ? quiet_nan : rounded) >> 16);
}

GRADSYNC_HOST_DEVICE inline float Widen(float value) { return value; }
GRADSYNC_HOST_DEVICE inline double Widen(double value) { return value; }
GRADSYNC_HOST_DEVICE inline void Narrow(float value, float& result) { result = value; }
GRADSYNC_HOST_DEVICE inline void Narrow(double value, double& result) { result = value; }

// A function object that multiplies a value by a scale. The product is computed in at least
// float32, so the scale is never rounded to 16 bits.
template <typename T>
class Multiply {
 public:
  using Scalar = T;

  GRADSYNC_HOST_DEVICE explicit Multiply(double scale) : scale_(static_cast<Wide>(scale)) {}

  GRADSYNC_HOST_DEVICE T operator()(T value) const {
    T result;
    Narrow(Widen(value) * scale_, result);
    return result;
  }

 private:
  using Wide = decltype(Widen(T{}));

  Wide scale_;
};

// Like Multiply, for float32 tensors that are sent as the 16-bit type `T`. Packing calls the
// overload that takes a float, and unpacking the one that takes a `T`.
template <typename T>
struct Narrowing {
  GRADSYNC_HOST_DEVICE T operator()(float value) const {
    T result;
    Narrow(value * scale, result);
    return result;
  }
  GRADSYNC_HOST_DEVICE float operator()(T value) const { return Widen(value) * scale; }

  float scale;
};

// FloatBits<T> gives the unsigned integer that is as wide as the floating-point type `T`, and the
// mask of the exponent's bits.
template <typename Unsigned, Unsigned kExponentBits>
struct BitsOf {
  using Type = Unsigned;
  static constexpr Unsigned kExponent = kExponentBits;
};
template <typename T>
struct FloatBits;
template <>
struct FloatBits<Float16> : BitsOf<std::uint16_t, 0x7c00> {};
template <>
struct FloatBits<BFloat16> : BitsOf<std::uint16_t, 0x7f80> {};
template <>
struct FloatBits<float> : BitsOf<std::uint32_t, 0x7f800000> {};
template <>
struct FloatBits<double> : BitsOf<std::uint64_t, 0x7ff0000000000000> {};

// Remembers whether any value passed to See() was NaN or infinite. `Scaling` is the function object
// that the copy uses. Only the specialisation for Multiply checks anything; this general case lets
// other copies compile to no check at all.
template <typename Scaling>
struct FiniteCheck {
  template <typename T>
  GRADSYNC_HOST_DEVICE void See(T /*value*/) {}
  [[nodiscard]] GRADSYNC_HOST_DEVICE bool failed() const { return false; }
};

// NaN and infinity have an exponent of all ones, and adding one to such an exponent carries into
// the sign bit. That test needs no comparison, so it vectorises for every type.
template <typename T>
class FiniteCheck<Multiply<T>> {
 public:
  GRADSYNC_HOST_DEVICE void See(T value) {
    constexpr Bits kExponent = FloatBits<T>::kExponent;
    constexpr auto kOne = static_cast<Bits>(kExponent & ~(kExponent << 1U));
    Bits bits = 0;
    std::memcpy(&bits, &value, sizeof(bits));
    carries_ |= static_cast<Bits>((bits & kExponent) + kOne);
  }
  [[nodiscard]] GRADSYNC_HOST_DEVICE bool failed() const {
    return (carries_ >> ((sizeof(Bits) * 8) - 1)) != 0;
  }

 private:
  using Bits = typename FloatBits<T>::Type;

  Bits carries_ = 0;
};

// Replaces Multiply where the scale is 1, and copies a value's bits unchanged. `T` is the unsigned
// integer that is as wide as the value.
template <typename T>
struct KeepBits {
  using Scalar = T;

  GRADSYNC_HOST_DEVICE T operator()(T value) const { return value; }
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_SUPPORT_SCALAR_H_
