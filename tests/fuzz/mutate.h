// Changes any field of any protobuf message, as directed by a fuzzer's input.
#ifndef GRADSYNC_TESTS_FUZZ_MUTATE_H_
#define GRADSYNC_TESTS_FUZZ_MUTATE_H_

#include <google/protobuf/message.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace gradsync::testing {

// Turns the fuzzer's input into a series of choices. Every choice is zero once the input has run
// out.
class Choices {
 public:
  explicit Choices(std::span<const std::uint8_t> bytes) : bytes_(bytes) {}

  bool empty() const { return bytes_.empty(); }

  int Below(std::size_t bound) {
    const std::string next = Bytes(1);
    return next.empty() ? 0 : static_cast<int>(static_cast<std::uint8_t>(next[0]) % bound);
  }

  std::string Bytes(std::size_t count) {
    const auto taken = bytes_.first(std::min(count, bytes_.size()));
    bytes_ = bytes_.subspan(taken.size());
    return {taken.begin(), taken.end()};
  }

 private:
  std::span<const std::uint8_t> bytes_;
};

// A value for `field` in protobuf's text format: a small number or an edge case. The value may not
// fit the field's type, and Mutate() then does not set it.
inline std::string ChooseValue(const google::protobuf::FieldDescriptor& field, Choices& choices) {
  using Field = google::protobuf::FieldDescriptor;
  static const std::vector<std::string> edges = {"255",
                                                 "65536",
                                                 "2147483647",
                                                 "2147483648",
                                                 "4294967295",
                                                 "4294967296",
                                                 "4611686018427387904",
                                                 "9223372036854775807",
                                                 "18446744073709551615",
                                                 "-1",
                                                 "-9223372036854775808",
                                                 "nan",
                                                 "inf"};
  if (field.type() == Field::TYPE_BYTES)
    return absl::StrCat("'", absl::CEscape(choices.Bytes(choices.Below(3))), "'");
  if (field.type() == Field::TYPE_STRING) {
    const std::vector<std::string> texts = {
        "", "a", "b", "a.0.b", "world", "\\n", std::string(5000, 'x')};
    return absl::StrCat("'", texts[choices.Below(texts.size())], "'");
  }
  if (field.type() == Field::TYPE_BOOL) return "true";
  const int choice = choices.Below(16 + edges.size());
  return choice < 16 ? absl::StrCat(choice) : edges[choice - 16];
}

// Sets, clears or extends one field of `message`, or of a message nested in it.
inline void Mutate(google::protobuf::Message& message, Choices& choices) {
  const google::protobuf::Reflection& access = *message.GetReflection();
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  // Half of the time, choose among the fields that are set. That leads deep into a message that is
  // otherwise valid.
  if (choices.Below(2) == 0) access.ListFields(message, &fields);
  const bool any = fields.empty();
  for (int i = 0; any && i < message.GetDescriptor()->field_count(); ++i) {
    fields.push_back(message.GetDescriptor()->field(i));
  }
  if (fields.empty()) return;
  const auto* field = fields[choices.Below(fields.size())];
  const int how = choices.Below(8);
  if (how == 7 || choices.empty()) return access.ClearField(&message, field);
  const int size = field->is_repeated() ? access.FieldSize(message, field) : 0;
  if (field->message_type() == nullptr) {
    if (size > 0 && how < 4) access.RemoveLast(&message, field);
    const std::string value = ChooseValue(*field, choices);
    google::protobuf::TextFormat::ParseFieldValueFromString(value, field, &message);
  } else if (!field->is_repeated()) {
    Mutate(*access.MutableMessage(&message, field), choices);
  } else if (size > 0 && how < 6) {
    Mutate(*access.MutableRepeatedMessage(&message, field, choices.Below(size)), choices);
  } else {
    Mutate(*access.AddMessage(&message, field), choices);
  }
}

}  // namespace gradsync::testing

#endif  // GRADSYNC_TESTS_FUZZ_MUTATE_H_
