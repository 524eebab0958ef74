// A rank's part in the votes of all its groups: passes messages between its Voters and its Links.
#ifndef GRADSYNC_CLIENT_VOTE_ROUTER_H_
#define GRADSYNC_CLIENT_VOTE_ROUTER_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "client/vote/net/links.h"
#include "client/vote/voter.h"
#include "gradsync/v1/worker.pb.h"

namespace gradsync::internal {

// Is told what the vote does. No method may block, or call back into the vote.
class VoteListener {
 public:
  virtual ~VoteListener() = default;

  // A message for the coordinator, about a group, an operation or an address.
  virtual void OnReport(v1::AttachRequest message) = 0;
  // As in `GroupMark`.
  virtual void OnDecided(std::uint32_t handle, std::uint64_t decided) = 0;
  // This rank's `operation` will never be answered. `refusal.members` are ranks here.
  virtual void OnRefused(const v1::Refusal& refusal, const v1::Operation& operation) = 0;
  // Another rank says that the job is stopped.
  virtual void OnPeerStop(const v1::Finding& finding) = 0;
};

struct VoteOptions {
  std::uint32_t rank = 0;
  std::uint32_t world_size = 1;
  VotePolicy policy = {};
  // All the job's ranks are on this host, so nothing need listen on the network.
  bool one_node = false;
  // The caller looks up the addresses in Links::wanted(). If false, the coordinator and the other
  // ranks are asked for them.
  bool has_store = false;
};

// Not thread-safe.
class VoteRouter {
 public:
  // `links` and `listener` must outlive the router.
  VoteRouter(const VoteOptions& options, Links& links, VoteListener& listener)
      : options_(options), links_(links), listener_(listener) {}

  // Returns the group's handle. `ranks` are in member order, and include this rank.
  std::uint32_t Open(const std::string& name, std::vector<std::uint32_t> ranks,
                     std::chrono::milliseconds timeout);
  void SetTimeout(std::uint32_t handle, std::chrono::milliseconds timeout);
  void ReleaseSet(std::uint32_t handle, std::uint32_t set);
  // Closes the group, as soon as this rank's operations there are decided.
  void Release(std::uint32_t handle);

  // Submits an operation of the group `operation.group`, and returns its request number.
  std::uint64_t Cast(v1::Operation operation);
  // Removes and returns the answer to an awaited operation, if that has come.
  std::optional<v1::Answer> TakeAnswer(std::uint64_t request);
  // Whether the group's operations up to `request` have been answered.
  [[nodiscard]] bool IsDecided(std::uint32_t handle, std::uint64_t request) const;
  // Tells the listener if the group's next answer will never come, even where that is only because
  // a member has finished or cannot be reached. Those matter only to a rank that waits.
  void ReportAnyRefusal(std::uint32_t handle);

  // From now on, each group's next operation is refused, so that all members stop at the same one.
  void RefuseFurtherOperations() { is_refusing_ = true; }
  // Tells all ranks that the job is stopped, unless this rank has already passed on such news.
  void SpreadStop(const v1::Finding& finding);

  // Connects to this rank's parent in the tree of all ranks, before any group needs that.
  void LinkToParent();
  // Takes the encoded `VoteAddress` of a rank.
  void ProvideAddress(std::uint32_t rank, const std::string& address);
  // Handles the result of Links::Wait().
  void Serve(const std::vector<int>& ready);

  [[nodiscard]] std::size_t PendingIn(std::uint32_t handle) const;
  // Whether any operation has been cast, and may yet be answered.
  [[nodiscard]] bool has_pending() const;
  // Absent if the group is closed.
  [[nodiscard]] std::optional<std::chrono::milliseconds> TimeoutOf(std::uint32_t handle) const;
  // The first neighbour to have died or raised an error, of those in the group if one is given.
  // The refusal's member is its rank.
  [[nodiscard]] std::optional<v1::Refusal> FirstFailure(std::optional<std::uint32_t> handle) const;
  // See Voter::SavePlanner().
  [[nodiscard]] v1::PlannerState SavePlanner(std::uint32_t handle, std::uint32_t set) const;
  // All of a `Resume` but its transfers.
  [[nodiscard]] v1::Resume Describe() const;

 private:
  struct Group {
    v1::OpenGroup open;
    std::uint64_t id;  // See `Vote.group`.
    std::vector<std::uint32_t> ranks;
    std::uint32_t member;
    std::map<Neighbour, std::uint32_t> neighbours;  // With the member number of each.
    Voter voter;
    bool is_released = false;
    bool has_reported_refusal = false;
  };

  // The votes of a group that this rank has not opened yet.
  struct EarlyVote {
    Neighbour from;
    v1::Vote vote;
  };

  void Handle(std::vector<LinkEvent> events);
  void OnLoss(Neighbour neighbour, const Loss& loss);
  void OnVote(Neighbour from, v1::Vote vote);
  void OnLookup(v1::AddressLookup lookup);
  // Carries out the effects of an event of the group's Voter. May close the group.
  void Apply(Group& group, VoteEffects effects);
  void OnDecided(const Group& group, VoteEffects::Decided& decided);
  void ReportRefusal(Group& group);
  void Send(Neighbour to, std::string_view frames);

  const VoteOptions options_;
  Links& links_;
  VoteListener& listener_;
  std::map<std::uint32_t, Group> groups_;             // By handle.
  std::map<std::uint64_t, std::uint32_t> handles_;    // By id.
  std::map<std::uint64_t, std::uint32_t> instances_;  // By the hash of a group's name and ranks.
  std::map<std::uint64_t, std::vector<EarlyVote>> early_;  // By id.
  std::size_t early_bytes_ = 0;
  std::map<std::uint64_t, v1::Answer> answers_;  // By request.
  std::vector<v1::Refusal> failures_;            // Of neighbours, in order.
  std::uint32_t last_handle_ = 0;
  std::uint64_t last_request_ = 0;
  std::uint64_t steps_ = 0;
  bool is_refusing_ = false;
  bool has_spread_stop_ = false;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_VOTE_ROUTER_H_
