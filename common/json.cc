#include "common/json.h"

#include <google/protobuf/stubs/common.h>
#include <google/protobuf/util/json_util.h>
#include <google/protobuf/wrappers.pb.h>

namespace gradsync {

std::string AsJson(const google::protobuf::Message& message, bool indented) {
  google::protobuf::util::JsonPrintOptions format;
  format.add_whitespace = indented;
#if GOOGLE_PROTOBUF_VERSION >= 5026000
  format.always_print_fields_with_no_presence = true;
#else
  format.always_print_primitive_fields = true;
#endif
  format.preserve_proto_field_names = true;
  std::string json;
  // Conversion can fail only for field types that our messages do not have.
  return google::protobuf::util::MessageToJsonString(message, &json, format).ok() ? json : "{}";
}

std::string AsJsonString(const std::string& text) {
  google::protobuf::StringValue value;
  value.set_value(text);
  return AsJson(value);
}

}  // namespace gradsync
