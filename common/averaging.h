// Compares and describes v1::Averaging, which says how a parameter set's gradients are averaged.
#ifndef GRADSYNC_COMMON_AVERAGING_H_
#define GRADSYNC_COMMON_AVERAGING_H_

#include <string>

#include "common/text.h"
#include "gradsync/v1/model.pb.h"

namespace gradsync {

inline bool SameAveraging(const v1::Averaging& a, const v1::Averaging& b) {
  return a.hook() == b.hook() && a.in_place() == b.in_place() && a.wire_dtype() == b.wire_dtype();
}

// Returns a clause to append to a description of a parameter set, such as ", with
// gradient_as_bucket_view". Empty for the default way of averaging.
inline std::string DescribeAveraging(const v1::Averaging& averaging) {
  std::string text = averaging.hook().empty() ? "" : ", with the hook " + Quote(averaging.hook());
  if (averaging.in_place()) text += ", with gradient_as_bucket_view";
  if (averaging.wire_dtype() == v1::DATA_TYPE_FLOAT16) text += ", with float16 on the wire";
  if (averaging.wire_dtype() == v1::DATA_TYPE_BFLOAT16) text += ", with bfloat16 on the wire";
  return text;
}

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_AVERAGING_H_
