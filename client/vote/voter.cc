#include "client/vote/voter.h"

#include <algorithm>
#include <variant>

#include "absl/strings/str_cat.h"
#include "client/vote/rules/claims.h"
#include "client/vote/tree.h"
#include "common/protocol.h"
#include "common/status_macros.h"
#include "common/validation.h"

namespace gradsync::internal {
namespace {

// The room that a frame needs around a ballot or an answer.
constexpr std::size_t kEnvelopeBytes = 64;

std::optional<v1::Refusal> RefuseIfTooLarge(const google::protobuf::MessageLite& message) {
  const std::size_t bytes = message.ByteSizeLong();
  if (bytes + kEnvelopeBytes <= kMaxMessageBytes) return std::nullopt;
  return NewRefusal(v1::REFUSAL_REASON_PROTOCOL_ERROR,
                    absl::StrCat("the ranks would have to swap ", bytes,
                                 " bytes in one message, and the limit is ", kMaxMessageBytes));
}

}  // namespace

Voter::Voter(std::uint32_t member, std::uint32_t size, VotePolicy policy)
    : member_(member), size_(size), policy_(policy), sets_(size) {
  for (const std::uint32_t child : ChildrenOf(member, size)) children_.push_back({child});
  if (member == 0) decider_.emplace(size, policy);
}

void Voter::Cast(v1::Operation operation, VoteEffects& effects) {
  pending_.push_back(std::move(operation));
  Advance(effects);
}

void Voter::RefuseNext(const v1::Refusal& refusal, VoteEffects& effects) {
  Refuse(decided_ + pending_.size(), refusal, member_, effects);
}

void Voter::Receive(std::uint32_t from, v1::Vote vote, VoteEffects& effects) {
  if (const absl::Status status = Accept(from, vote, effects); !status.ok()) {
    v1::Refusal refusal = NewRefusal(v1::REFUSAL_REASON_PROTOCOL_ERROR,
                                     absl::StrCat("a vote is malformed: ", status.message()));
    refusal.add_members(from);
    Lose(from, refusal, effects);
  }
  Advance(effects);
}

absl::Status Voter::Accept(std::uint32_t from, v1::Vote& vote, VoteEffects& effects) {
  const auto child = std::ranges::find(children_, from, &Child::member);
  const bool is_parent = member_ != 0 && from == ParentOf(member_);
  if (is_parent ? parent_lost_.has_value() : child == children_.end() || child->lost) {
    return absl::OkStatus();
  }
  if (vote.has_refusal()) {
    Refuse(std::max(vote.sequence(), decided_), vote.refusal(), from, effects);
    return absl::OkStatus();
  }
  if (is_parent) {
    if (!vote.has_answer() || vote.sequence() != decided_ || decided_ == merged_) {
      return Malformed("it is not the next answer");
    }
    return Complete(std::move(*vote.mutable_answer()), effects);
  }
  if (vote.sequence() >= refused_at_) return absl::OkStatus();
  if (!vote.has_ballot() || vote.sequence() != merged_ + child->ballots.size()) {
    return Malformed("it is not the next ballot");
  }
  GRADSYNC_RETURN_IF_ERROR(ValidateBallot(vote.ballot(), size_));
  child->ballots.push_back(std::move(*vote.mutable_ballot()));
  return absl::OkStatus();
}

void Voter::Lose(std::uint32_t neighbour, const v1::Refusal& refusal, VoteEffects& effects) {
  if (member_ != 0 && neighbour == ParentOf(member_) && !parent_lost_) parent_lost_ = refusal;
  const auto child = std::ranges::find(children_, neighbour, &Child::member);
  if (child != children_.end() && !child->lost) child->lost = refusal;
  Advance(effects);
}

void Voter::Advance(VoteEffects& effects) {
  if (parent_lost_ && !pending_.empty()) Refuse(decided_, *parent_lost_, member_, effects);
  while (merged_ < std::min(decided_ + pending_.size(), refused_at_)) {
    bool is_complete = true;
    for (const Child& child : children_) {
      if (!child.ballots.empty()) continue;
      is_complete = false;
      if (child.lost) Refuse(merged_, *child.lost, member_, effects);
    }
    if (!is_complete) return;
    const std::uint64_t sequence = merged_;
    if (const auto refusal = PassOnBallots(effects)) Refuse(sequence, *refusal, member_, effects);
  }
}

std::optional<v1::Refusal> Voter::PassOnBallots(VoteEffects& effects) {
  const v1::Operation& own = pending_[merged_ - decided_];
  v1::Ballot ballot = BallotOf(own, member_, policy_);
  for (Child& child : children_) {
    if (auto refusal = MergeBallot(std::move(child.ballots.front()), child.member, ballot)) {
      return refusal;
    }
    child.ballots.pop_front();
  }
  if (!decider_) {
    if (auto refusal = RefuseIfTooLarge(ballot)) return refusal;
    VoteEffects::Send& send = effects.sends.emplace_back();
    send.members = {ParentOf(member_)};
    send.vote.set_sequence(merged_++);
    *send.vote.mutable_ballot() = std::move(ballot);
    return std::nullopt;
  }
  Decision decision = decider_->Decide(own, std::move(ballot));
  if (const auto* refusal = std::get_if<v1::Refusal>(&decision)) return *refusal;
  auto& answer = std::get<v1::Answer>(decision);
  if (auto refusal = RefuseIfTooLarge(answer)) return refusal;
  if (const absl::Status status = Complete(std::move(answer), effects); !status.ok()) {
    return NewRefusal(v1::REFUSAL_REASON_PROTOCOL_ERROR,
                      absl::StrCat("the ballots give no valid answer: ", status.message()));
  }
  ++merged_;
  return std::nullopt;
}

absl::Status Voter::Complete(v1::Answer answer, VoteEffects& effects) {
  GRADSYNC_RETURN_IF_ERROR(sets_.Adopt(pending_.front(), answer));
  if (!children_.empty()) {
    VoteEffects::Send& send = effects.sends.emplace_back();
    send.members = ChildMembers();
    send.vote.set_sequence(decided_);
    *send.vote.mutable_answer() = answer;
  }
  effects.decided.push_back({std::move(pending_.front()), std::move(answer)});
  pending_.pop_front();
  ++decided_;
  return absl::OkStatus();
}

void Voter::Refuse(std::uint64_t sequence, const v1::Refusal& refusal, std::uint32_t from,
                   VoteEffects& effects) {
  if (sequence >= refused_at_) return;
  refused_at_ = sequence;
  refusal_ = refusal;
  VoteEffects::Send& send = effects.sends.emplace_back();
  send.members = ChildMembers();
  if (member_ != 0) send.members.push_back(ParentOf(member_));
  std::erase(send.members, from);
  send.vote.set_sequence(sequence);
  *send.vote.mutable_refusal() = refusal;
}

std::vector<std::uint32_t> Voter::ChildMembers() const {
  std::vector<std::uint32_t> members;
  members.reserve(children_.size() + 1);
  for (const Child& child : children_) members.push_back(child.member);
  return members;
}

void Voter::Release(std::uint32_t set) {
  sets_.Release(set);
  if (decider_) decider_->Release(set);
}

const v1::Refusal* Voter::refusal() const {
  return decided_ >= refused_at_ && !pending_.empty() ? &refusal_ : nullptr;
}

void Voter::Describe(v1::ResumedGroup& resumed) const {
  resumed.set_decided(decided_);
  sets_.Describe(resumed);
  resumed.mutable_operations()->Add(pending_.begin(), pending_.end());
}

}  // namespace gradsync::internal
