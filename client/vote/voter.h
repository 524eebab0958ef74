// One member's part in the vote of one group, as a state machine with no threads, clock or I/O.
// vote.proto describes the vote.
#ifndef GRADSYNC_CLIENT_VOTE_VOTER_H_
#define GRADSYNC_CLIENT_VOTE_VOTER_H_

#include <cstdint>
#include <deque>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "client/vote/rules/agreed_sets.h"
#include "client/vote/rules/decider.h"
#include "gradsync/v1/vote.pb.h"
#include "gradsync/v1/worker.pb.h"

namespace gradsync::internal {

// What the owner of a Voter must do after an event.
struct VoteEffects {
  struct Send {
    std::vector<std::uint32_t> members;  // Neighbours in the tree.
    v1::Vote vote;                       // Its `group` is not filled in.
  };
  struct Decided {
    v1::Operation operation;
    v1::Answer answer;
  };

  std::vector<Send> sends;
  std::vector<Decided> decided;  // In order.
};

// Every member that gets an answer to an operation gets the same one, and none gets an answer
// unless all members have cast matching operations. Messages between two neighbours must arrive in
// order and once. Not thread-safe.
class Voter {
 public:
  Voter(std::uint32_t member, std::uint32_t size, VotePolicy policy);

  // Submits this member's next operation. Earlier ones need not have been decided.
  void Cast(v1::Operation operation, VoteEffects& effects);
  // Refuses this member's next operation for all members. The earlier ones are still decided.
  void RefuseNext(const v1::Refusal& refusal, VoteEffects& effects);
  // Takes a message from the neighbour `from`. One that breaks the protocol causes a refusal.
  void Receive(std::uint32_t from, v1::Vote vote, VoteEffects& effects);
  // Notes that nothing more will come from `neighbour`. An operation that needs it is refused with
  // `refusal`.
  void Lose(std::uint32_t neighbour, const v1::Refusal& refusal, VoteEffects& effects);
  // Forgets a parameter set that this member has dropped.
  void Release(std::uint32_t set);

  // How many operations have been answered, and those that have been cast since.
  [[nodiscard]] std::uint64_t decided() const { return decided_; }
  [[nodiscard]] const std::deque<v1::Operation>& pending() const { return pending_; }
  // Why the first pending operation will never be answered. Null unless that is so.
  [[nodiscard]] const v1::Refusal* refusal() const;

  // Empty except on member 0, which alone has the planners.
  [[nodiscard]] v1::PlannerState SavePlanner(std::uint32_t set) const {
    return decider_ ? decider_->SavePlanner(set) : v1::PlannerState();
  }

  // Fills in all of `resumed` but `open`.
  void Describe(v1::ResumedGroup& resumed) const;

 private:
  struct Child {
    std::uint32_t member;
    std::deque<v1::Ballot> ballots;  // From sequence number `merged_` on.
    std::optional<v1::Refusal> lost;
  };

  absl::Status Accept(std::uint32_t from, v1::Vote& vote, VoteEffects& effects);
  // Merges and passes on the ballots of each operation that this member's whole subtree has cast.
  void Advance(VoteEffects& effects);
  // Does that for the operation numbered `merged_`, or returns why it must be refused.
  std::optional<v1::Refusal> PassOnBallots(VoteEffects& effects);
  // Completes the first pending operation, and passes `answer` to the children.
  absl::Status Complete(v1::Answer answer, VoteEffects& effects);
  // Tells all neighbours but `from`, unless an operation as early has been refused already.
  void Refuse(std::uint64_t sequence, const v1::Refusal& refusal, std::uint32_t from,
              VoteEffects& effects);
  [[nodiscard]] std::vector<std::uint32_t> ChildMembers() const;

  std::uint32_t member_;
  std::uint32_t size_;
  VotePolicy policy_;
  std::vector<Child> children_;  // Ascending.
  std::optional<v1::Refusal> parent_lost_;
  std::optional<Decider> decider_;  // Only on member 0.
  AgreedSets sets_;

  std::deque<v1::Operation> pending_;
  std::uint64_t decided_ = 0;
  std::uint64_t merged_ = 0;  // How many operations' ballots have been passed on.
  std::uint64_t refused_at_ = std::numeric_limits<std::uint64_t>::max();
  v1::Refusal refusal_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_VOTE_VOTER_H_
