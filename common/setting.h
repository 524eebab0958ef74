// Reads the environment.
#ifndef GRADSYNC_COMMON_SETTING_H_
#define GRADSYNC_COMMON_SETTING_H_

#include <cstdlib>
#include <string>

#include "absl/strings/ascii.h"

namespace gradsync {

// Empty if unset. Files of variables often leave a carriage return or a space behind.
inline std::string Setting(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr ? "" : std::string(absl::StripAsciiWhitespace(value));
}

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_SETTING_H_
