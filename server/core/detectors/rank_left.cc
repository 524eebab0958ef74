#include "server/core/detectors/rank_left.h"

#include <cstddef>
#include <string>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "server/core/findings/descriptions.h"
#include "server/core/findings/evidence.h"
#include "server/core/state/group.h"

namespace gradsync::server {
namespace {

// An operation that another member is at, and that the rank who left never sent.
struct Need {
  const PendingOperation* pending = nullptr;
  const Group* group = nullptr;
};

Need FindNeed(const Rank& rank) {
  for (const Membership& membership : rank.memberships) {
    const Group& group = *membership.group;
    if (group.head(membership.member) != nullptr || group.is_behind()) continue;
    for (std::uint32_t member = 0; member < group.size(); ++member) {
      if (const PendingOperation* head = group.head(member)) return {head, &group};
    }
  }
  return {};
}

// A torch.distributed call that failed on some rank, or a send or receive in which a rank may be
// waiting for `leaver`. Empty if there is none.
std::string BlockedCall(std::uint32_t leaver, const Roster& roster) {
  for (const Rank& rank : roster) {
    if (!rank.failed_call.empty()) return Printable(rank.failed_call);
    if (!rank.wait || !rank.wait->wait.has_transfer()) continue;
    const v1::PeerTransfer& transfer = rank.wait->wait.transfer();
    if (!transfer.has_peer() || transfer.peer() == leaver) {
      return Printable(rank.wait->wait.description());
    }
  }
  return "";
}

// Such as "finished" or "raised an error (KeyError: 'x')".
std::string DescribeEnding(const Rank& rank) {
  constexpr std::size_t kMaxQuotedBytes = 120;
  if (!rank.raised()) return "finished";
  const std::string error = rank.goodbye.value_or("");
  return absl::StrCat("raised an error (", Clip(error.substr(0, error.find('\n')), kMaxQuotedBytes),
                      ")");
}

// Whether a transport failed on a rank that has a registered model, and so may have been sending
// gradients. Buckets are launched before the step is reported, so the failure can be the only sign
// of that step.
bool GradientsFailed(const Roster& roster) {
  for (const Rank& rank : roster) {
    if (!rank.transport_error) continue;
    for (const Membership& membership : rank.memberships) {
      if (!membership.group->sets().empty()) return true;
    }
  }
  return false;
}

}  // namespace

v1::Finding RankLeft(std::uint32_t rank, const Roster& roster, Time now) {
  const Rank& leaver = roster[rank];
  const Need need = FindNeed(leaver);
  const bool at_step = need.pending != nullptr && !need.pending->sets.empty();
  const std::string call = BlockedCall(rank, roster);
  const bool training =
      at_step || (need.pending == nullptr && call.empty() && GradientsFailed(roster));

  std::string steps = Count(leaver.steps, "step");
  std::string others = "other ranks were still running";
  if (at_step) {
    const ParameterSet& set = *need.pending->sets.front();
    steps = absl::StrCat(Count(set.steps(), "step"), " of ", Quote(set.name()));
    others = absl::StrCat("other ranks need its gradients for step ", set.steps());
  } else if (need.pending != nullptr) {
    others = "other ranks need it at " + DescribeOperation(*need.pending, *need.group);
  } else if (!call.empty()) {
    others = "another rank needs it at " + call;
  } else if (training) {
    others = "other ranks were still sending gradients or other tensors";
  }
  v1::Finding finding = NewFinding(v1::FINDING_KIND_RANK_LEFT, v1::SEVERITY_STOP,
                                   absl::StrCat("rank ", rank, " ", DescribeEnding(leaver),
                                                " after ", steps, ", while ", others, "."),
                                   {rank}, roster);

  Tally seen;
  for (std::uint32_t other = 0; other < roster.size(); ++other) {
    if (other != rank) seen.Add(other, DescribeRank(roster[other], now));
  }
  seen.AddTo(finding);
  AddEvidence({rank}, DescribeRank(leaver, now), finding);

  if (leaver.raised() || (leaver.exit && !leaver.exit->clean())) {
    finding.set_advice(
        "Start with that rank's own output. Later errors on other ranks follow from it.");
  } else if (const auto advice =
                 need.group != nullptr ? AdviceOfHeads(*need.group) : std::nullopt) {
    finding.set_advice(*advice);
  } else if (training) {
    finding.set_advice(
        "If it ran out of data first, give every rank the same number of batches, or put "
        "the training loop inside the model's join().");
  } else {
    finding.set_advice(
        "Every rank must make the same collective calls. Look for an early return, or a branch "
        "that depends on the rank. If its data ran out first, use the model's join().");
  }
  return finding;
}

}  // namespace gradsync::server
