// Writes protobuf messages as the JSON that users' programs read.
#ifndef GRADSYNC_COMMON_JSON_H_
#define GRADSYNC_COMMON_JSON_H_

#include <google/protobuf/message.h>

#include <string>

namespace gradsync {

// Keys are the field names as the .proto file spells them, and fields with default values are
// included. Unless `indented`, the result is a single line with no newline at its end.
std::string AsJson(const google::protobuf::Message& message, bool indented = false);

// Returns `text` as a JSON string, with quotes and escapes.
std::string AsJsonString(const std::string& text);

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_JSON_H_
