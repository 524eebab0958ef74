// Views a repeated field of a protobuf message as a std::span. The field's elements are contiguous,
// but its iterators do not declare that, so std::span cannot be constructed from it directly.
#ifndef GRADSYNC_COMMON_AS_SPAN_H_
#define GRADSYNC_COMMON_AS_SPAN_H_

#include <cstddef>
#include <span>

#include "google/protobuf/repeated_field.h"

namespace gradsync {

template <typename Number>
std::span<const Number> AsSpan(const google::protobuf::RepeatedField<Number>& field) {
  return {field.data(), static_cast<std::size_t>(field.size())};
}

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_AS_SPAN_H_
