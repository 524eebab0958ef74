#include "server/core/findings/descriptions.h"

#include <algorithm>
#include <cstddef>

#include "absl/strings/str_cat.h"
#include "common/tensors.h"
#include "common/text.h"

namespace gradsync::server {
namespace {

std::string DescribeCollective(const v1::Collective& collective, const Group& group) {
  std::string text = "a barrier";
  if (collective.kind() != v1::COLLECTIVE_KIND_BARRIER) {
    if (collective.kind() == v1::COLLECTIVE_KIND_BROADCAST) {
      text = absl::StrCat("a broadcast from rank ", group.ranks()[collective.root()]);
    } else if (collective.kind() == v1::COLLECTIVE_KIND_ALL_REDUCE) {
      text = absl::StrCat("an all-reduce (", Printable(collective.reduction()), ")");
    } else {
      text = "a gather";
    }
    absl::StrAppend(&text, " of ", DescribeTensor(collective.dtype(), collective.shape()));
  }
  if (collective.backend() == v1::BACKEND_UNSPECIFIED) return text;
  return absl::StrCat(text, " ", DescribeBackend(collective.backend()));
}

std::string DescribeStep(const PendingOperation& step) {
  if (step.sets.empty()) return "the end of backward";
  std::string text = "the end of backward, with the gradients of ";
  for (std::size_t i = 0; i < step.sets.size(); ++i) {
    const ParameterSet& set = *step.sets[i];
    absl::StrAppend(&text, i == 0 ? "" : " and ", "step ", set.steps(), " of ", Quote(set.name()));
    // Models of one class have the same name, so the id tells the later models apart.
    if (set.id() > 1) absl::StrAppend(&text, " (set ", set.id(), ")");
  }
  return text;
}

bool HasWrapper(const Rank& rank) {
  return std::ranges::any_of(rank.memberships, [](const Membership& membership) {
    return !membership.group->sets().empty();
  });
}

std::string DescribePhase(const Rank& rank) {
  switch (rank.phase) {
    case v1::PHASE_OTHER:
      return rank.sees_forward || HasWrapper(rank) ? "alive, outside forward and backward"
                                                   : "alive";
    case v1::PHASE_FORWARD:
      return "alive, in forward";
    case v1::PHASE_BACKWARD:
      if (!HasWrapper(rank)) return "alive, in backward";
      return absl::StrCat("alive, in backward, ", Count(rank.buckets_launched, "bucket"),
                          " launched");
    case v1::PHASE_SYNC:
      return "alive, finishing a step or a collective";
    case v1::PHASE_OPTIMIZER:
      return "alive, in the optimizer";
    default:
      return "alive";
  }
}

}  // namespace

std::string InGroup(const Group& group) {
  if (group.name().empty() || (group.whole_job() && group.name() == "world")) return "";
  return " in group " + Quote(group.name());
}

std::string DescribeCall(const std::string& description, const std::string& call_site) {
  return Printable(call_site.empty() ? description
                                     : absl::StrCat(description, " (", call_site, ")"));
}

std::string DescribeOperation(const PendingOperation& pending, const Group& group) {
  const v1::Operation& operation = pending.operation;
  std::string text;
  if (operation.has_register_set()) {
    text = "the registration of " + Quote(operation.register_set().name());
  } else if (operation.has_step()) {
    text = DescribeStep(pending);
  } else if (operation.has_follow()) {
    text = "join(), out of data and following the next step";
  } else if (operation.has_collective()) {
    text = DescribeCollective(operation.collective(), group);
  } else if (operation.has_framework_collective()) {
    const v1::FrameworkCollective& collective = operation.framework_collective();
    text = DescribeCall(collective.description(), collective.call_site());
  } else {
    text = "the set-up of a transport";
  }
  return text + InGroup(group);
}

std::string DescribeTransportFailure(const Rank& rank) {
  return absl::StrCat("its transport failed", rank.failed_call.empty() ? "" : " at ",
                      Printable(rank.failed_call), "\n", rank.transport_error.value_or(""));
}

std::string DescribeRank(const Rank& rank, Time now) {
  if (rank.left()) {
    const std::string exit = rank.exit && !rank.exit->clean() ? DescribeExit(*rank.exit) : "";
    if (rank.raised()) {
      return absl::StrCat("raised an error", exit.empty() ? "" : " and ", exit, "\n",
                          rank.goodbye.value_or(""));
    }
    return exit.empty() ? "finished" : "finished, then " + exit;
  }
  if (rank.exit) return DescribeExit(*rank.exit);
  if (rank.process_gone) return "its process is gone, and it said no goodbye";
  if (!rank.connected) return "has not connected to the coordinator";
  if (rank.transport_error) return DescribeTransportFailure(rank);
  if (rank.broken()) return "its connection to the coordinator ended without a goodbye";
  if (rank.QuietFor(kMissedHeartbeats, now)) {
    return "no heartbeat for " + DescribeDuration(now - rank.last_heard);
  }
  for (const Membership& membership : rank.memberships) {
    if (const PendingOperation* awaited = membership.group->awaited(membership.member)) {
      return "waiting at " + DescribeOperation(*awaited, *membership.group);
    }
  }
  if (rank.wait) {
    return absl::StrCat(rank.wait->wait.on_device() ? "its GPU is waiting at " : "waiting at ",
                        Printable(rank.wait->wait.description()),
                        InGroup(*rank.wait->membership.group));
  }
  for (const Membership& membership : rank.memberships) {
    const PendingOperation* head = membership.group->head(membership.member);
    if (head != nullptr && !membership.group->is_behind()) {
      return absl::StrCat(DescribePhase(rank), "; has begun ",
                          DescribeOperation(*head, *membership.group));
    }
  }
  return DescribePhase(rank);
}

bool AllWaitForDataLoaders(const Ranks& ranks, const Roster& roster) {
  bool any = false;
  for (const std::uint32_t rank : ranks) {
    if (!roster[rank].stack) continue;
    if (!roster[rank].in_data_loader) return false;
    any = true;
  }
  return any;
}

std::optional<std::string> AdviceOfHeads(const Group& group) {
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    const PendingOperation* head = group.head(member);
    if (head == nullptr || head->operation.framework_collective().advice().empty()) continue;
    return head->operation.framework_collective().advice();
  }
  return std::nullopt;
}

std::string DescribeExit(const Exit& exit) {
  if (exit.signal == 0) return absl::StrCat("exited with code ", exit.code);
  return "was killed by " + DescribeSignal(exit.signal);
}

std::string DescribeWait(const Waiting& waiting) {
  const Group& group = *waiting.membership.group;
  if (waiting.pending != nullptr) return DescribeOperation(*waiting.pending, group);
  return Printable(waiting.reported->description()) + InGroup(group);
}

}  // namespace gradsync::server
