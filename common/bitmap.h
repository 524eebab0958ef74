// Operations on the protocol's bitmaps, which have one bit for each parameter of a parameter set.
// model.proto defines the encoding. Bits beyond the end of a bitmap count as zero.
#ifndef GRADSYNC_COMMON_BITMAP_H_
#define GRADSYNC_COMMON_BITMAP_H_

#include <algorithm>
#include <bit>
#include <cstddef>
#include <string>
#include <string_view>

namespace gradsync {

inline bool TestBit(std::string_view bitmap, std::size_t index) {
  return index / 8 < bitmap.size() &&
         ((static_cast<unsigned char>(bitmap[index / 8]) >> (index % 8)) & 1U) != 0;
}

// Grows `bitmap` as needed.
inline void SetBit(std::string& bitmap, std::size_t index) {
  if (index / 8 >= bitmap.size()) bitmap.resize((index / 8) + 1);
  bitmap[index / 8] =
      static_cast<char>(static_cast<unsigned char>(bitmap[index / 8]) | (1U << (index % 8)));
}

inline void ClearBit(std::string& bitmap, std::size_t index) {
  if (!TestBit(bitmap, index)) return;
  bitmap[index / 8] =
      static_cast<char>(static_cast<unsigned char>(bitmap[index / 8]) ^ (1U << (index % 8)));
}

// Sets in `bitmap` every bit that is set in `other`.
//
// This loop and the next two store through a local pointer. As far as the compiler knows, a store
// through the string could change the string's own size or address, which would keep the loop from
// being vectorised.
inline void AddBits(std::string& bitmap, std::string_view other) {
  if (bitmap.size() < other.size()) bitmap.resize(other.size());
  char* const bits = bitmap.data();
  for (std::size_t i = 0; i < other.size(); ++i) bits[i] = static_cast<char>(bits[i] | other[i]);
}

// Clears in `bitmap` every bit that is set in `other`.
inline void RemoveBits(std::string& bitmap, std::string_view other) {
  const std::size_t size = std::min(bitmap.size(), other.size());
  char* const bits = bitmap.data();
  for (std::size_t i = 0; i < size; ++i) bits[i] = static_cast<char>(bits[i] & ~other[i]);
}

// Clears in `bitmap` every bit that is not set in `other`.
inline void KeepBits(std::string& bitmap, std::string_view other) {
  const std::size_t size = std::min(bitmap.size(), other.size());
  bitmap.resize(size);
  char* const bits = bitmap.data();
  for (std::size_t i = 0; i < size; ++i) bits[i] = static_cast<char>(bits[i] & other[i]);
}

inline std::string Without(std::string bitmap, std::string_view removed) {
  RemoveBits(bitmap, removed);
  return bitmap;
}

inline std::string InBoth(std::string bitmap, std::string_view other) {
  KeepBits(bitmap, other);
  return bitmap;
}

// Calls `visit` with the index of each bit that is set, ascending.
template <typename Visitor>
void ForEachBit(std::string_view bitmap, const Visitor& visit) {
  for (std::size_t i = 0; i < bitmap.size(); ++i) {
    for (unsigned bits = static_cast<unsigned char>(bitmap[i]); bits != 0; bits &= bits - 1) {
      visit((i * 8) + std::countr_zero(bits));
    }
  }
}

inline bool AnyBit(std::string_view bitmap) {
  char any = 0;
  for (const char bits : bitmap) any = static_cast<char>(any | bits);
  return any != 0;
}

// Whether every bit that is set in `bitmap` is also set in `other`.
inline bool IsSubset(std::string_view bitmap, std::string_view other) {
  const std::size_t size = std::min(bitmap.size(), other.size());
  char extra = 0;
  for (std::size_t i = 0; i < size; ++i) extra = static_cast<char>(extra | (bitmap[i] & ~other[i]));
  return extra == 0 && !AnyBit(bitmap.substr(size));
}

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_BITMAP_H_
