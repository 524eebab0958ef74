// How far a group's sequence has come, and the answers that a member may yet ask for again.
#ifndef GRADSYNC_SERVER_CORE_STATE_ANSWER_LOG_H_
#define GRADSYNC_SERVER_CORE_STATE_ANSWER_LOG_H_

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "gradsync/v1/worker.pb.h"

namespace gradsync::server {

// worker.proto defines places.
class AnswerLog {
 public:
  explicit AnswerLog(std::uint32_t group_size) : known_(group_size) {}

  std::uint64_t completed() const { return completed_; }
  // The places that every member still in the job knows to be complete, as of the last Settle().
  std::uint64_t settled() const { return settled_; }
  bool IsKnownTo(std::uint32_t member) const { return known_[member] >= completed_; }

  // Completes the next place.
  void Append(std::optional<v1::Answer> answer);
  // Takes on what a member that comes back knows.
  void Merge(const v1::ResumedGroup& resumed);

  void Acknowledge(std::uint32_t member, std::uint64_t known);
  // The member has left, and will ask for nothing.
  void MarkLeft(std::uint32_t member);
  // Drops the answers that nobody can need. O(members) if anything has changed.
  void Settle();

  // Null if that place had no answer, or is settled.
  const v1::Answer* AnswerAt(std::uint64_t sequence_number) const;

 private:
  std::uint64_t completed_ = 0;
  std::uint64_t settled_ = 0;
  std::vector<std::uint64_t> known_;  // By member.
  bool changed_ = false;
  std::map<std::uint64_t, v1::Answer> answers_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_ANSWER_LOG_H_
