// Makes arbitrary text safe to send to the coordinator. Protobuf requires a string field to be
// valid UTF-8, and otherwise refuses to parse the whole message.
#ifndef GRADSYNC_CLIENT_BASE_UTF8_H_
#define GRADSYNC_CLIENT_BASE_UTF8_H_

#include <cstddef>
#include <string>
#include <string_view>

#include "absl/strings/escaping.h"
#include "common/text.h"

namespace gradsync::internal {

// Returns `text` unchanged if it is valid UTF-8, and otherwise with C-style escapes for its bytes.
inline std::string AsUtf8(std::string_view text) {
  std::string copy(text);
  return IsUtf8(copy) ? copy : absl::CHexEscape(copy);
}

// Returns about the first 2,000 bytes of `text`, as valid UTF-8.
inline std::string PrintableExcerpt(std::string_view text) {
  constexpr std::size_t kMaxBytes = 2000;
  return AsUtf8(Clip(text, kMaxBytes));
}

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_BASE_UTF8_H_
