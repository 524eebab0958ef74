// Reads settings from environment variables.
#ifndef GRADSYNC_COMMON_ENVIRONMENT_H_
#define GRADSYNC_COMMON_ENVIRONMENT_H_

#include <cstdlib>
#include <optional>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"

namespace gradsync {

// Returns the value of `variable`, or an empty string if it is unset. Surrounding white space is
// dropped, because files of variables often leave a carriage return or a space behind.
inline std::string Setting(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr ? "" : std::string(absl::StripAsciiWhitespace(value));
}

// Parses a boolean setting: 1 or 0, on or off, true or false, yes or no, in upper or lower case.
// Returns nothing for other text.
inline std::optional<bool> ParseSwitch(const std::string& text) {
  if (absl::EqualsIgnoreCase(text, "on")) return true;
  if (absl::EqualsIgnoreCase(text, "off")) return false;
  bool value = false;
  return absl::SimpleAtob(text, &value) ? std::optional(value) : std::nullopt;
}

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_ENVIRONMENT_H_
