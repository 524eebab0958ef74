// The root's part of the vote: turns the ballot of a whole group into an answer.
#ifndef GRADSYNC_CLIENT_VOTE_RULES_DECIDER_H_
#define GRADSYNC_CLIENT_VOTE_RULES_DECIDER_H_

#include <cstdint>
#include <map>
#include <variant>

#include "client/vote/rules/ballot.h"
#include "client/vote/rules/step_decider.h"
#include "gradsync/v1/vote.pb.h"

namespace gradsync::internal {

using Decision = std::variant<v1::Answer, v1::Refusal>;

// Deterministic, and not thread-safe.
class Decider {
 public:
  Decider(std::uint32_t group_size, VotePolicy policy) : group_size_(group_size), policy_(policy) {}

  // Decides the group's next operation. `first` is the operation of member 0, and `ballot` has
  // those of all members.
  Decision Decide(const v1::Operation& first, v1::Ballot ballot);

  // Forgets a parameter set that member 0 has dropped.
  void Release(std::uint32_t set) { sets_.erase(set); }

  // Empty if there is no such parameter set.
  [[nodiscard]] v1::PlannerState SavePlanner(std::uint32_t set) const {
    const auto found = sets_.find(set);
    return found == sets_.end() ? v1::PlannerState() : found->second.planner().Save();
  }

 private:
  Decision DecideStep(const v1::Step& first, const v1::Ballot& ballot);
  Decision DecideSets(const v1::Step& first, const v1::Ballot& ballot, v1::Answer answer);

  std::uint32_t group_size_;
  VotePolicy policy_;
  std::map<std::uint32_t, StepDecider> sets_;
  std::uint32_t last_set_ = 0;
  bool has_timed_step_ = false;  // The first such step includes start-up, so its wait is left out.
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_VOTE_RULES_DECIDER_H_
