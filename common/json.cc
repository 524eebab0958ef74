#include "common/json.h"

#include <google/protobuf/util/json_util.h>
#include <google/protobuf/wrappers.pb.h>

namespace gradsync {

std::string AsJson(const google::protobuf::Message& message, bool indented) {
  google::protobuf::util::JsonPrintOptions format;
  format.add_whitespace = indented;
  format.always_print_primitive_fields = true;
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
