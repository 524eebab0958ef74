// The steps of a job that the detectors did not see. See `Gap` in admin.proto.
#ifndef GRADSYNC_SERVER_CORE_STATE_GAPS_H_
#define GRADSYNC_SERVER_CORE_STATE_GAPS_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>

#include "gradsync/v1/admin.pb.h"

namespace gradsync::server {

class Gaps {
 public:
  // Adds the steps from `first` up to, but not including, `end`.
  void Add(std::uint64_t first, std::uint64_t end) {
    constexpr std::size_t kGapsKept = 64;
    if (first >= end) return;
    if (!gaps_.empty() && first <= gaps_.back().end) {
      gaps_.back().end = std::max(gaps_.back().end, end);
      return;
    }
    gaps_.push_back({first, end});
    if (gaps_.size() > kGapsKept) gaps_.pop_front();
  }

  void Describe(v1::JobStatus& status) const {
    for (const auto& [first, end] : gaps_) {
      v1::Gap& gap = *status.add_gaps();
      gap.set_first_step(first);
      gap.set_steps(end - first);
    }
  }

 private:
  struct Range {
    std::uint64_t first;
    std::uint64_t end;
  };

  std::deque<Range> gaps_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_GAPS_H_
