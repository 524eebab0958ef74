#include "client/vote/router.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/vote/rules/claims.h"
#include "client/vote/tree.h"
#include "common/protocol.h"

namespace gradsync::internal {
namespace {

// Children that are ahead send votes of groups that this rank has yet to open. No healthy job comes
// near this limit on them.
constexpr std::size_t kMaxEarlyBytes = 256U << 20U;

v1::Refusal RefusalFor(const Loss& loss, std::uint32_t member) {
  v1::Refusal refusal = NewRefusal(loss.reason, loss.detail);
  refusal.add_members(member);
  return refusal;
}

// The plan of the next step, if `verdict` changes it.
const v1::Plan* NewPlanIn(const v1::SetVerdict& verdict) {
  if (verdict.has_next_plan()) return &verdict.next_plan();
  return verdict.has_redeclared() ? &verdict.redeclared().plan() : nullptr;
}

}  // namespace

std::uint32_t VoteRouter::Open(const std::string& name, std::vector<std::uint32_t> ranks,
                               std::chrono::milliseconds timeout) {
  const std::uint32_t size = ranks.size();
  const std::uint32_t member = std::ranges::find(ranks, options_.rank) - ranks.begin();
  v1::AttachRequest message;
  v1::OpenGroup& open = *message.mutable_open_group();
  open.set_handle(++last_handle_);
  open.set_name(name);
  open.set_timeout_ms(timeout.count());
  if (size != options_.world_size || !std::ranges::is_sorted(ranks)) {
    open.mutable_ranks()->Add(ranks.begin(), ranks.end());
  }
  const std::uint64_t key = HashOf(absl::StrCat(absl::StrJoin(open.ranks(), ","), "/", name));
  open.set_instance(instances_[key]++);
  const std::uint64_t id = HashOf(absl::StrCat(key, "/", open.instance()));

  Group added{open, id, std::move(ranks), member, {}, Voter(member, size, options_.policy)};
  Group& group = groups_.emplace(last_handle_, std::move(added)).first->second;
  handles_[id] = last_handle_;
  listener_.OnReport(std::move(message));
  if (member != 0) group.neighbours[{group.ranks[ParentOf(member)], true}] = ParentOf(member);
  for (const std::uint32_t child : ChildrenOf(member, size)) {
    group.neighbours[{group.ranks[child], false}] = child;
  }

  if (auto early = early_.extract(id)) {
    for (auto& [from, vote] : early.mapped()) {
      early_bytes_ -= vote.SpaceUsedLong();
      OnVote(from, std::move(vote));
    }
  }
  VoteEffects effects;
  for (const auto& [neighbour, its_member] : group.neighbours) {
    const Loss* loss = links_.loss(neighbour);
    if (loss != nullptr) group.voter.Lose(its_member, RefusalFor(*loss, its_member), effects);
  }
  Apply(group, std::move(effects));
  return last_handle_;
}

void VoteRouter::SetTimeout(std::uint32_t handle, std::chrono::milliseconds timeout) {
  groups_.at(handle).open.set_timeout_ms(timeout.count());
  v1::AttachRequest message;
  message.mutable_set_timeout()->set_group(handle);
  message.mutable_set_timeout()->set_timeout_ms(timeout.count());
  listener_.OnReport(std::move(message));
}

void VoteRouter::ReleaseSet(std::uint32_t handle, std::uint32_t set) {
  groups_.at(handle).voter.Release(set);
  v1::AttachRequest message;
  message.mutable_release_set()->set_group(handle);
  message.mutable_release_set()->set_set(set);
  listener_.OnReport(std::move(message));
}

void VoteRouter::Release(std::uint32_t handle) {
  Group& group = groups_.at(handle);
  group.is_released = true;
  Apply(group, {});
}

std::uint64_t VoteRouter::Cast(v1::Operation operation) {
  Group& group = groups_.at(operation.group());
  operation.set_request(++last_request_);
  operation.set_steps(steps_);
  v1::AttachRequest message;
  *message.mutable_operation() = operation;
  listener_.OnReport(std::move(message));
  // A rank with children connects to its parent while it waits for their ballots.
  if (group.member != 0) Send({group.ranks[ParentOf(group.member)], true}, {});
  VoteEffects effects;
  if (is_refusing_) group.voter.RefuseNext(NewRefusal(v1::REFUSAL_REASON_STOPPED), effects);
  group.voter.Cast(std::move(operation), effects);
  Apply(group, std::move(effects));
  return last_request_;
}

void VoteRouter::Apply(Group& group, VoteEffects effects) {
  for (auto& [members, vote] : effects.sends) {
    v1::Frame frame;
    *frame.mutable_vote() = std::move(vote);
    frame.mutable_vote()->set_group(group.id);
    const std::string bytes = EncodeFrame(frame);
    // The last child has the largest subtree, and so the longest way still to go.
    std::ranges::reverse(members);
    for (const std::uint32_t member : members) {
      Send({group.ranks[member], member < group.member}, bytes);
    }
  }
  const std::uint32_t handle = group.open.handle();
  for (VoteEffects::Decided& decided : effects.decided) OnDecided(group, decided);
  if (!effects.decided.empty()) listener_.OnDecided(handle, group.voter.decided());

  const v1::Refusal* refusal = group.voter.refusal();
  if (refusal != nullptr && refusal->reason() != v1::REFUSAL_REASON_MEMBER_FINISHED &&
      refusal->reason() != v1::REFUSAL_REASON_MEMBER_UNREACHABLE) {
    ReportRefusal(group);
  }
  if (!group.is_released || (refusal == nullptr && !group.voter.pending().empty())) return;
  handles_.erase(group.id);
  groups_.erase(handle);
  v1::AttachRequest message;
  message.mutable_close_group()->set_group(handle);
  listener_.OnReport(std::move(message));
}

void VoteRouter::OnDecided(const Group& group, VoteEffects::Decided& decided) {
  const auto report_plan = [&](std::uint32_t set, const v1::Plan* plan) {
    if (group.member != 0 || plan == nullptr) return;
    v1::AttachRequest message;
    message.mutable_new_plan()->set_group(group.open.handle());
    message.mutable_new_plan()->set_set(set);
    *message.mutable_new_plan()->mutable_plan() = *plan;
    listener_.OnReport(std::move(message));
  };
  auto& [operation, answer] = decided;
  if (answer.has_registered()) report_plan(answer.registered().set(), &answer.registered().plan());
  for (const v1::SetVerdict& verdict : answer.verdict().sets()) {
    report_plan(verdict.set(), NewPlanIn(verdict));
  }
  if (answer.has_verdict() && operation.has_step()) ++steps_;
  if (IsAwaited(operation)) answers_[operation.request()] = std::move(answer);
}

void VoteRouter::ReportAnyRefusal(std::uint32_t handle) { ReportRefusal(groups_.at(handle)); }

void VoteRouter::ReportRefusal(Group& group) {
  const v1::Refusal* refusal = group.voter.refusal();
  if (refusal == nullptr || std::exchange(group.has_reported_refusal, true)) return;
  v1::AttachRequest message;
  message.mutable_vote_refused()->set_group(group.open.handle());
  listener_.OnReport(std::move(message));
  v1::Refusal by_rank = NewRefusal(refusal->reason(), refusal->detail());
  for (const std::uint32_t member : refusal->members()) {
    if (member < group.ranks.size()) by_rank.add_members(group.ranks[member]);
  }
  listener_.OnRefused(by_rank, group.voter.pending().front());
}

void VoteRouter::Send(Neighbour to, std::string_view frames) {
  const std::size_t wanted = links_.wanted().size();
  links_.Send(to, frames);
  if (options_.has_store || links_.wanted().size() == wanted) return;
  // The coordinator may be away, and a rank on the way through the tree may have finished. So both
  // are asked, except for the parent in that tree itself.
  v1::AttachRequest message;
  message.mutable_address_query()->set_rank(to.rank);
  listener_.OnReport(std::move(message));
  if (options_.rank != 0 && to.rank == ParentOf(options_.rank)) return;
  v1::AddressLookup lookup;
  lookup.set_asker(options_.rank);
  lookup.set_owner(to.rank);
  OnLookup(std::move(lookup));
}

void VoteRouter::OnLookup(v1::AddressLookup lookup) {
  if (std::max(lookup.asker(), lookup.owner()) >= options_.world_size) return;
  if (lookup.address().empty() && lookup.owner() == options_.rank) {
    lookup.set_address(links_.address());
  }
  const std::uint32_t target = lookup.address().empty() ? lookup.owner() : lookup.asker();
  if (target == options_.rank) return ProvideAddress(lookup.owner(), lookup.address());
  v1::Frame frame;
  *frame.mutable_lookup() = std::move(lookup);
  const std::uint32_t hop = NextHop(options_.rank, target);
  Send({hop, hop < options_.rank}, EncodeFrame(frame));
}

void VoteRouter::LinkToParent() {
  if (options_.rank != 0) Send({ParentOf(options_.rank), true}, {});
}

void VoteRouter::ProvideAddress(std::uint32_t rank, const std::string& address) {
  std::vector<LinkEvent> events;
  links_.Connect(rank, address, events);
  Handle(std::move(events));
}

void VoteRouter::Serve(const std::vector<int>& ready) {
  std::vector<LinkEvent> events;
  links_.Serve(ready, events);
  Handle(std::move(events));
}

void VoteRouter::Handle(std::vector<LinkEvent> events) {
  for (auto& [from, what] : events) {
    v1::Frame* frame = std::get_if<v1::Frame>(&what);
    if (frame == nullptr) {
      OnLoss(from, std::get<Loss>(what));
    } else if (frame->has_vote()) {
      OnVote(from, std::move(*frame->mutable_vote()));
    } else if (frame->has_lookup()) {
      OnLookup(std::move(*frame->mutable_lookup()));
    } else if (frame->has_stop() && !has_spread_stop_) {
      SpreadStop(frame->stop());
      listener_.OnPeerStop(frame->stop());
    }
  }
}

void VoteRouter::OnLoss(Neighbour neighbour, const Loss& loss) {
  if (loss.reason == v1::REFUSAL_REASON_MEMBER_DIED ||
      loss.reason == v1::REFUSAL_REASON_MEMBER_RAISED) {
    failures_.push_back(RefusalFor(loss, neighbour.rank));
  }
  for (auto next = groups_.begin(); next != groups_.end();) {
    Group& group = (next++)->second;
    const auto found = group.neighbours.find(neighbour);
    if (found == group.neighbours.end()) continue;
    VoteEffects effects;
    group.voter.Lose(found->second, RefusalFor(loss, found->second), effects);
    Apply(group, std::move(effects));
  }
}

void VoteRouter::OnVote(Neighbour from, v1::Vote vote) {
  const auto handle = handles_.find(vote.group());
  if (handle == handles_.end()) {
    if (early_bytes_ > kMaxEarlyBytes) {
      return OnLoss(from, {v1::REFUSAL_REASON_PROTOCOL_ERROR,
                           "it sends too many votes of groups that are not open"});
    }
    const EarlyVote& kept = early_[vote.group()].emplace_back(from, std::move(vote));
    early_bytes_ += kept.vote.SpaceUsedLong();
    return;
  }
  Group& group = groups_.at(handle->second);
  const auto member = group.neighbours.find(from);
  if (member == group.neighbours.end()) return;
  VoteEffects effects;
  group.voter.Receive(member->second, std::move(vote), effects);
  Apply(group, std::move(effects));
}

void VoteRouter::SpreadStop(const v1::Finding& finding) {
  if (std::exchange(has_spread_stop_, true)) return;
  v1::Frame frame;
  *frame.mutable_stop() = finding;
  links_.SendToAll(EncodeFrame(frame));
}

std::optional<v1::Answer> VoteRouter::TakeAnswer(std::uint64_t request) {
  auto answer = answers_.extract(request);
  return answer ? std::optional(std::move(answer.mapped())) : std::nullopt;
}

bool VoteRouter::IsDecided(std::uint32_t handle, std::uint64_t request) const {
  const auto& pending = groups_.at(handle).voter.pending();
  return pending.empty() || pending.front().request() > request;
}

std::size_t VoteRouter::PendingIn(std::uint32_t handle) const {
  return groups_.at(handle).voter.pending().size();
}

bool VoteRouter::has_pending() const {
  return std::ranges::any_of(groups_, [](const auto& entry) {
    const Voter& voter = entry.second.voter;
    return !voter.pending().empty() && voter.refusal() == nullptr;
  });
}

std::optional<std::chrono::milliseconds> VoteRouter::TimeoutOf(std::uint32_t handle) const {
  const auto found = groups_.find(handle);
  if (found == groups_.end()) return std::nullopt;
  return std::chrono::milliseconds(found->second.open.timeout_ms());
}

v1::PlannerState VoteRouter::SavePlanner(std::uint32_t handle, std::uint32_t set) const {
  const auto found = groups_.find(handle);
  return found == groups_.end() ? v1::PlannerState() : found->second.voter.SavePlanner(set);
}

std::optional<v1::Refusal> VoteRouter::FirstFailure(std::optional<std::uint32_t> handle) const {
  const auto group = handle ? groups_.find(*handle) : groups_.end();
  for (const v1::Refusal& failure : failures_) {
    if (!handle || (group != groups_.end() &&
                    std::ranges::count(group->second.ranks, failure.members(0)) > 0)) {
      return failure;
    }
  }
  return std::nullopt;
}

v1::Resume VoteRouter::Describe() const {
  v1::Resume resume;
  resume.set_steps(steps_);
  for (const auto& [handle, group] : groups_) {
    v1::ResumedGroup& resumed = *resume.add_groups();
    *resumed.mutable_open() = group.open;
    group.voter.Describe(resumed);
  }
  return resume;
}

}  // namespace gradsync::internal
