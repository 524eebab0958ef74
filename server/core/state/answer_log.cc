#include "server/core/state/answer_log.h"

#include <algorithm>
#include <cstddef>
#include <limits>
#include <utility>

namespace gradsync::server {
namespace {

// A rank awaits each answer, so it can lack only the last few. This limit bounds the memory taken
// by a client that never acknowledges answers.
constexpr std::size_t kMaxAnswersKept = 64;

}  // namespace

void AnswerLog::Append(std::optional<v1::Answer> answer) {
  if (answer) answers_[completed_] = *std::move(answer);
  ++completed_;
  changed_ = true;
}

void AnswerLog::Merge(const v1::ResumedGroup& resumed) {
  completed_ = std::max(completed_, resumed.known());
  for (const auto& [sequence_number, answer] : resumed.answers())
    answers_.try_emplace(sequence_number, answer);
  changed_ = true;
}

void AnswerLog::Acknowledge(std::uint32_t member, std::uint64_t known) {
  known = std::min(known, completed_);
  if (known <= known_[member]) return;
  known_[member] = known;
  changed_ = true;
}

void AnswerLog::MarkLeft(std::uint32_t member) {
  known_[member] = std::numeric_limits<std::uint64_t>::max();
  changed_ = true;
}

void AnswerLog::Settle() {
  if (!std::exchange(changed_, false)) return;
  settled_ = std::min(completed_, std::ranges::min(known_));
  answers_.erase(answers_.begin(), answers_.lower_bound(settled_));
  while (answers_.size() > kMaxAnswersKept) answers_.erase(answers_.begin());
}

const v1::Answer* AnswerLog::AnswerAt(std::uint64_t sequence_number) const {
  const auto found = answers_.find(sequence_number);
  return found == answers_.end() ? nullptr : &found->second;
}

}  // namespace gradsync::server
