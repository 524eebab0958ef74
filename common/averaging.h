#ifndef GRADSYNC_COMMON_AVERAGING_H_
#define GRADSYNC_COMMON_AVERAGING_H_

#include "gradsync/v1/model.pb.h"

namespace gradsync {

inline bool SameAveraging(const v1::Averaging& a, const v1::Averaging& b) {
  return a.hook() == b.hook() && a.in_place() == b.in_place();
}

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_AVERAGING_H_
