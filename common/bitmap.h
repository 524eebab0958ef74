// The protocol's bitmaps of parameters; see model.proto.
#ifndef GRADSYNC_COMMON_BITMAP_H_
#define GRADSYNC_COMMON_BITMAP_H_

#include <cstddef>
#include <string>
#include <string_view>

namespace gradsync {

// False beyond the end of `bitmap`.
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

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_BITMAP_H_
