// Whole-bitmap arithmetic, a byte at a time, for merging the reports of many ranks.
#ifndef GRADSYNC_SERVER_CORE_BITMAPS_H_
#define GRADSYNC_SERVER_CORE_BITMAPS_H_

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>

namespace gradsync::server {

// Adds the bits of `other` to `bitmap`.
inline void AddBits(std::string& bitmap, std::string_view other) {
  if (bitmap.size() < other.size()) bitmap.resize(other.size());
  for (std::size_t i = 0; i < other.size(); ++i) {
    bitmap[i] = static_cast<char>(bitmap[i] | other[i]);
  }
}

// Removes the bits of `other` from `bitmap`.
inline void RemoveBits(std::string& bitmap, std::string_view other) {
  const std::size_t size = std::min(bitmap.size(), other.size());
  for (std::size_t i = 0; i < size; ++i) bitmap[i] = static_cast<char>(bitmap[i] & ~other[i]);
}

// Removes from `bitmap` the bits that `other` lacks.
inline void KeepBits(std::string& bitmap, std::string_view other) {
  if (bitmap.size() > other.size()) bitmap.resize(other.size());
  for (std::size_t i = 0; i < bitmap.size(); ++i) {
    bitmap[i] = static_cast<char>(bitmap[i] & other[i]);
  }
}

inline bool AnyBit(std::string_view bitmap) {
  return bitmap.find_first_not_of('\0') != std::string_view::npos;
}

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_BITMAPS_H_
