// Messages as JSON, for people's programs.
#ifndef GRADSYNC_COMMON_JSON_H_
#define GRADSYNC_COMMON_JSON_H_

#include <google/protobuf/message.h>

#include <string>

namespace gradsync {

// With the fields' own names, and zeros spelled out. One line with no newline, unless `indented`.
std::string AsJson(const google::protobuf::Message& message, bool indented = false);

// In quotes, with escapes.
std::string AsJsonString(const std::string& text);

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_JSON_H_
