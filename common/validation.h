// Checks of the declarations and plans that come from another process, whether a rank or the
// coordinator reads them. Every error is INVALID_ARGUMENT, and says what is wrong.
#ifndef GRADSYNC_COMMON_VALIDATION_H_
#define GRADSYNC_COMMON_VALIDATION_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "gradsync/v1/model.pb.h"

namespace gradsync {

using Specs = google::protobuf::RepeatedPtrField<v1::TensorSpec>;

// Far more than any device has room for, yet small enough that sizes in bytes, and their sums,
// cannot overflow.
inline constexpr std::uint64_t kMaxElements = std::uint64_t{1} << 48U;

// An INVALID_ARGUMENT whose message is the pieces joined together.
template <typename... Pieces>
absl::Status Malformed(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

// In these, `what` names the value in the error's text.
absl::Status ValidateName(const char* what, const std::string& name);
// Checks that `values` are distinct, and below `limit`.
absl::Status ValidateDistinct(const char* what, std::span<const std::uint32_t> values,
                              std::size_t limit);
absl::Status ValidateSpecs(const char* what, const Specs& specs);

absl::Status ValidateTensor(v1::DataType dtype, const v1::Shape& shape);
absl::Status ValidateParameters(const v1::Parameters& parameters);
// Checks that `plan` holds each of `specs` once.
absl::Status ValidatePlan(const v1::Plan& plan, const Specs& specs);

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_VALIDATION_H_
