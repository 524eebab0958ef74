// The real Voters of a whole group, joined by test doubles of their connections.
#ifndef GRADSYNC_TESTS_CLIENT_VOTE_VOTING_GROUP_H_
#define GRADSYNC_TESTS_CLIENT_VOTE_VOTING_GROUP_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <utility>
#include <vector>

#include "client/vote/rules/claims.h"
#include "client/vote/tree.h"
#include "client/vote/voter.h"

namespace gradsync::internal {

class VotingGroup {
 public:
  // A vote, or with none the end of the connection.
  struct Message {
    std::uint32_t from;
    std::uint32_t to;
    std::optional<v1::Vote> vote;
  };

  explicit VotingGroup(std::uint32_t size, VotePolicy policy = {})
      : decided_(size), is_dead_(size) {
    voters_.reserve(size);
    for (std::uint32_t member = 0; member < size; ++member)
      voters_.emplace_back(member, size, policy);
  }

  [[nodiscard]] std::uint32_t size() const { return voters_.size(); }
  Voter& voter(std::uint32_t member) { return voters_[member]; }
  [[nodiscard]] bool is_dead(std::uint32_t member) const { return is_dead_[member]; }
  // The operations that the member has had answers to. The caller may remove them.
  std::vector<VoteEffects::Decided>& decided(std::uint32_t member) { return decided_[member]; }
  // The messages on their way, oldest first.
  std::list<Message>& in_flight() { return in_flight_; }

  // Runs `event` on the member's Voter, and queues what that sends.
  void On(std::uint32_t member, const std::function<void(Voter&, VoteEffects&)>& event) {
    VoteEffects effects;
    event(voters_[member], effects);
    for (const VoteEffects::Send& send : effects.sends) {
      for (const std::uint32_t to : send.members) in_flight_.push_back({member, to, send.vote});
    }
    for (VoteEffects::Decided& each : effects.decided) decided_[member].push_back(std::move(each));
  }

  void Cast(std::uint32_t member, v1::Operation operation) {
    On(member,
       [&](Voter& voter, VoteEffects& effects) { voter.Cast(std::move(operation), effects); });
  }

  // Ends the member. Its neighbours see that after the messages that it has sent.
  void Kill(std::uint32_t member) {
    is_dead_[member] = true;
    if (member != 0) in_flight_.push_back({member, ParentOf(member)});
    for (const std::uint32_t child : ChildrenOf(member, size()))
      in_flight_.push_back({member, child});
  }

  // Delivers the oldest message of the connection that the message at `position` is on.
  void Deliver(std::size_t position = 0) {
    const Message& chosen = *std::next(in_flight_.begin(), static_cast<std::ptrdiff_t>(position));
    auto oldest = in_flight_.begin();
    while (oldest->from != chosen.from || oldest->to != chosen.to) ++oldest;
    Message message = std::move(*oldest);
    in_flight_.erase(oldest);
    if (is_dead_[message.to]) return;
    On(message.to, [&](Voter& voter, VoteEffects& effects) {
      message.vote ? voter.Receive(message.from, *std::move(message.vote), effects)
                   : voter.Lose(message.from, NewRefusal(v1::REFUSAL_REASON_MEMBER_DIED), effects);
    });
  }

  void DeliverAll() {
    while (!in_flight_.empty()) Deliver();
  }

 private:
  std::vector<Voter> voters_;
  std::vector<std::vector<VoteEffects::Decided>> decided_;
  std::vector<bool> is_dead_;
  std::list<Message> in_flight_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_TESTS_CLIENT_VOTE_VOTING_GROUP_H_
