// Runs one group's vote under a seeded schedule of delays, deaths, mismatches and stops, and checks
// the outcome against what the schedule alone implies.
#ifndef GRADSYNC_TESTS_CLIENT_VOTE_RANDOM_VOTE_H_
#define GRADSYNC_TESTS_CLIENT_VOTE_RANDOM_VOTE_H_

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/bitmap.h"
#include "common/protocol.h"
#include "tests/client/vote/voting_group.h"
#include "tests/dice.h"

namespace gradsync::internal {

class RandomVote {
 public:
  explicit RandomVote(std::uint32_t seed)
      : dice_(seed),
        // More than 64 members make a tree of three levels.
        group_(1 + dice_.Below(dice_.Percent(3) ? 80 : 12)),
        scripts_(group_.size()),
        cast_(group_.size()) {
    WriteScripts();
  }

  // Returns what went wrong, or an empty string.
  std::string Run() {
    const std::uint32_t deaths_per_mille = dice_.Percent(40) ? 200 / group_.size() : 0;
    for (std::vector<std::uint32_t> ready = Ready(); !ready.empty() || !group_.in_flight().empty();
         ready = Ready()) {
      if (dice_.Below(1000) < deaths_per_mille) {
        Kill(dice_.Below(group_.size()));
      } else if (const std::size_t move = dice_.Below(ready.size() + group_.in_flight().size());
                 move < ready.size()) {
        Cast(ready[move]);
      } else {
        group_.Deliver(move - ready.size());
      }
    }
    std::string problems;
    for (std::uint32_t member = 0; member < group_.size(); ++member) {
      if (const char* problem = Judge(member))
        absl::StrAppend(&problems, "member ", member, problem);
    }
    return problems;
  }

  [[nodiscard]] bool had_death() const { return had_death_; }
  [[nodiscard]] bool had_obstacle() const { return obstacle_ < kOperations; }

 private:
  static constexpr std::size_t kOperations = 6;
  static constexpr std::uint32_t kParameters = 4;

  void WriteScripts() {
    v1::Operation registration;
    v1::Parameters& parameters = *registration.mutable_register_set()->mutable_parameters();
    parameters.set_backend(v1::BACKEND_CPU);
    for (std::uint32_t index = 0; index < kParameters; ++index) {
      v1::TensorSpec& spec = *parameters.add_specs();
      spec.set_name(absl::StrCat(index));
      spec.set_dtype(v1::DATA_TYPE_FLOAT32);
    }
    for (auto& script : scripts_) script.push_back(registration);
    for (std::size_t position = 1; position < kOperations; ++position) {
      const std::uint32_t kind = dice_.Below(3);
      for (auto& script : scripts_) script.push_back(NewOperation(kind));
    }
    if (group_.size() == 1 || !dice_.Percent(30)) return;
    obstacle_ = dice_.Below(kOperations);
    odd_member_ = dice_.Below(group_.size());
    is_stop_ = dice_.Percent(30);
    if (!is_stop_)
      scripts_[odd_member_][obstacle_].mutable_framework_collective()->set_signature("odd");
  }

  v1::Operation NewOperation(std::uint32_t kind) {
    v1::Operation operation;
    if (kind == 0) {
      operation.mutable_framework_collective()->set_blocking(dice_.Percent(30));
    } else if (kind == 1) {
      operation.mutable_exchange()->set_value(absl::StrCat(dice_.Below(3)));
    } else if (dice_.Percent(20)) {
      operation.mutable_follow();
    } else {
      v1::SetReport& report = *operation.mutable_step()->add_reports();
      report.set_set(1);
      if (dice_.Percent(20)) SetBit(*report.mutable_used(), dice_.Below(kParameters));
    }
    return operation;
  }

  // The members that can go on to their next operation.
  std::vector<std::uint32_t> Ready() {
    std::vector<std::uint32_t> ready;
    for (std::uint32_t member = 0; member < group_.size(); ++member) {
      const auto& pending = group_.voter(member).pending();
      if (!group_.is_dead(member) && cast_[member] < kOperations &&
          (pending.empty() || !IsAwaited(pending.back()))) {
        ready.push_back(member);
      }
    }
    return ready;
  }

  void Cast(std::uint32_t member) {
    if (is_stop_ && member == odd_member_ && cast_[member] == obstacle_) {
      group_.On(member, [](Voter& voter, VoteEffects& effects) {
        voter.RefuseNext(NewRefusal(v1::REFUSAL_REASON_STOPPED), effects);
      });
    }
    group_.Cast(member, scripts_[member][cast_[member]++]);
  }

  // A member that dies may lose the last messages that it wrote to each neighbour.
  void Kill(std::uint32_t member) {
    if (group_.is_dead(member)) return;
    had_death_ = true;
    std::vector<bool> is_cut(group_.size());
    group_.in_flight().remove_if([&](const VotingGroup::Message& message) {
      if (message.from != member) return false;
      if (dice_.Percent(30)) is_cut[message.to] = true;
      return static_cast<bool>(is_cut[message.to]);
    });
    group_.Kill(member);
  }

  // Whether `answer` has exactly what all members put into the operation at `position`.
  [[nodiscard]] bool IsRight(const v1::Answer& answer, std::size_t position) const {
    const v1::Operation& first = scripts_.front()[position];
    if (first.has_register_set()) return answer.registered().set() == 1;
    if (first.has_framework_collective()) return answer.has_matched();
    std::vector<std::string> values;
    std::string used;
    std::uint32_t root = group_.size();
    for (std::uint32_t member = 0; member < group_.size(); ++member) {
      const v1::Operation& operation = scripts_[member][position];
      values.push_back(operation.exchange().value());
      if (!operation.has_step()) continue;
      AddBits(used, operation.step().reports(0).used());
      root = std::min(root, member);
    }
    std::vector<std::string> exchanged;
    for (const v1::Run& run : answer.exchanged().runs()) {
      exchanged.insert(exchanged.end(), run.members(), run.value());
    }
    if (first.has_exchange()) return exchanged == values;
    if (root == group_.size()) return answer.has_all_joined();
    return answer.verdict().sets_size() == 1 && answer.verdict().sets(0).used() == used &&
           answer.verdict().sets(0).buffer_root() == root;
  }

  const char* Judge(std::uint32_t member) {
    const auto& decided = group_.decided(member);
    if (decided.size() > std::min(obstacle_, std::ranges::min(cast_))) {
      return " has an answer to an operation that not all members have made. ";
    }
    for (std::size_t position = 0; position < decided.size(); ++position) {
      const v1::Answer& answer = decided[position].answer;
      if (!IsRight(answer, position) ||
          answer.SerializeAsString() != group_.decided(0).at(position).answer.SerializeAsString()) {
        return " has a wrong answer. ";
      }
    }
    if (!had_death_ && decided.size() != obstacle_) return " was refused a sound operation. ";
    const bool is_stuck = decided.size() < kOperations && group_.voter(member).refusal() == nullptr;
    return is_stuck && !group_.is_dead(member) ? " is stuck. " : nullptr;
  }

  Dice dice_;
  VotingGroup group_;
  std::vector<std::vector<v1::Operation>> scripts_;
  std::vector<std::size_t> cast_;
  // The first operation that must be refused, because one member differs there or has been stopped.
  std::size_t obstacle_ = kOperations;
  std::uint32_t odd_member_ = 0;
  bool is_stop_ = false;
  bool had_death_ = false;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_TESTS_CLIENT_VOTE_RANDOM_VOTE_H_
