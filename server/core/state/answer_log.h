// How far a group's sequence of operations has come, and the answers that a reconnecting member may
// still ask for.
#ifndef GRADSYNC_SERVER_CORE_STATE_ANSWER_LOG_H_
#define GRADSYNC_SERVER_CORE_STATE_ANSWER_LOG_H_

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "gradsync/v1/worker.pb.h"

namespace gradsync::server {

// Operations have sequence numbers from 0. A count of n means the operations numbered below n.
class AnswerLog {
 public:
  explicit AnswerLog(std::uint32_t group_size) : known_(group_size) {}

  std::uint64_t completed() const { return completed_; }
  // How many operations every member still in the job knows to be complete, as of the last
  // Settle().
  std::uint64_t settled() const { return settled_; }
  // Whether `member` knows of every completed operation.
  bool IsKnownTo(std::uint32_t member) const { return known_[member] >= completed_; }

  // Completes the next operation. `answer` is absent if no member awaited an answer.
  void Append(std::optional<v1::Answer> answer);
  // Adds the completed operations and the answers that a reconnecting member knows.
  void Merge(const v1::ResumedGroup& resumed);

  // Notes that `member` knows the first `known` operations to be complete.
  void Acknowledge(std::uint32_t member, std::uint64_t known);
  // Notes that `member` has left the job, and will ask for no answer.
  void MarkLeft(std::uint32_t member);
  // Updates settled(), and drops the answers that no member can need. O(members) if anything has
  // changed.
  void Settle();

  // Null if that operation had no answer, or its answer has been dropped.
  const v1::Answer* AnswerAt(std::uint64_t sequence_number) const;

 private:
  std::uint64_t completed_ = 0;
  std::uint64_t settled_ = 0;
  std::vector<std::uint64_t> known_;  // By member.
  bool changed_ = false;
  std::map<std::uint64_t, v1::Answer> answers_;  // By sequence number.
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_ANSWER_LOG_H_
