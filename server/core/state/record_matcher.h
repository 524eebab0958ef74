// Puts together the `BackwardRecord`s that a group's members send for the same step.
#ifndef GRADSYNC_SERVER_CORE_STATE_RECORD_MATCHER_H_
#define GRADSYNC_SERVER_CORE_STATE_RECORD_MATCHER_H_

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "gradsync/v1/watch.pb.h"

namespace gradsync::server {

// Members may drop records, or send some that no other member sends. So records are matched by
// their numbers, and a step that some member has left out is given up.
class RecordMatcher {
 public:
  explicit RecordMatcher(std::uint32_t members) : members_(members) {}

  // Returns the step's records by member if `record` was the last of them, and otherwise none.
  std::vector<v1::BackwardRecord> Add(std::uint32_t member, const v1::BackwardRecord& record);

 private:
  struct Step {
    std::map<std::uint32_t, v1::BackwardRecord> by_member;
    std::uint64_t bytes = 0;
  };

  void DropOldest();

  std::uint32_t members_;
  // By the records' `synchronised` and `unsynchronised`, and so oldest first.
  std::map<std::pair<std::uint64_t, std::uint64_t>, Step> incomplete_;
  std::uint64_t bytes_ = 0;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_RECORD_MATCHER_H_
