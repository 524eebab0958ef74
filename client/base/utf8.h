// The protocol's strings must be UTF-8, or the whole message fails to parse.
#ifndef GRADSYNC_CLIENT_BASE_UTF8_H_
#define GRADSYNC_CLIENT_BASE_UTF8_H_

#include <cstddef>
#include <string>
#include <string_view>

#include "absl/strings/escaping.h"
#include "common/text.h"

namespace gradsync::internal {

// `text` if it is UTF-8, and otherwise with its bytes escaped.
inline std::string AsUtf8(std::string_view text) {
  std::string copy(text);
  return IsUtf8(copy) ? copy : absl::CHexEscape(copy);
}

// The start of a message of any length, as UTF-8.
inline std::string PrintableExcerpt(std::string_view text) {
  constexpr std::size_t kMaxBytes = 2000;
  return AsUtf8(Clip(text, kMaxBytes));
}

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_BASE_UTF8_H_
