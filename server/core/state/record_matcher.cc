#include "server/core/state/record_matcher.h"

namespace gradsync::server {
namespace {

// Ranks that accumulate gradients, and the stages of a pipeline, can be many backwards apart.
constexpr std::size_t kIncompleteStepsKept = 256;
constexpr std::uint64_t kRecordBytesPerMember = 1U << 20U;

}  // namespace

std::vector<v1::BackwardRecord> RecordMatcher::Add(std::uint32_t member,
                                                   const v1::BackwardRecord& record) {
  const std::pair key(record.synchronised(), record.unsynchronised());
  Step& step = incomplete_[key];
  if (step.by_member.try_emplace(member, record).second) {
    step.bytes += record.ByteSizeLong();
    bytes_ += record.ByteSizeLong();
  }
  std::vector<v1::BackwardRecord> records;
  if (step.by_member.size() == members_) {
    for (auto& [sender, sent] : step.by_member) records.push_back(std::move(sent));
    // A member sends its records in order, so no earlier step can be completed any more.
    while (!incomplete_.empty() && incomplete_.begin()->first <= key) DropOldest();
  }
  while (incomplete_.size() > kIncompleteStepsKept || bytes_ > kRecordBytesPerMember * members_) {
    DropOldest();
  }
  return records;
}

void RecordMatcher::DropOldest() {
  bytes_ -= incomplete_.extract(incomplete_.begin()).mapped().bytes;
}

}  // namespace gradsync::server
