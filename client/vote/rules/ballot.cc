#include "client/vote/rules/ballot.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/vote/rules/claims.h"
#include "client/vote/rules/set_tally.h"
#include "common/phases.h"
#include "common/protocol.h"
#include "common/validation.h"

namespace gradsync::internal {
namespace {

// Fills in the ballot of one member.
class BallotWriter {
 public:
  BallotWriter(std::uint32_t member, v1::Ballot& ballot) : member_(member), ballot_(ballot) {}

  void Claim(Topic topic, std::uint64_t value, std::uint64_t which = 0) {
    AddClaim(SubjectOf(topic, which), value, member_, ballot_);
  }

  void Write(const v1::Step& step) {
    std::string sets = absl::StrJoin(step.launch_order(), ",");
    for (const v1::SetReport& report : step.reports()) {
      absl::StrAppend(&sets, "/", report.set());
      *ballot_.add_sets() = TallyOf(report, member_);
      if (report.has_parameters()) {
        Claim(Topic::kParameters, HashOf(report.parameters()), report.set());
      }
      if (report.has_buffers()) Claim(Topic::kBuffers, HashOf(report.buffers()), report.set());
    }
    Claim(Topic::kSteppedSets, HashOf(sets));
    *ballot_.mutable_launch_order() = step.launch_order();
    if (step.reports().empty() || step.reports(0).skipped() || !step.reports(0).has_times()) return;
    ballot_.set_timed(1);
    ballot_.set_total_work_us(Total(PhasesOf(step.reports(0).times())));
    ballot_.set_longest_work_us(ballot_.total_work_us());
    ballot_.set_slowest_member(member_);
  }

  void Write(const v1::Follow& follow) {
    ballot_.set_following(1);
    ballot_.set_uncounted(follow.leave_divisor() ? 1 : 0);
    if (follow.refuse_uneven()) ballot_.add_refusing_uneven(member_);
    ballot_.set_fewest_followed(follow.steps_followed());
    ballot_.set_last_joined(member_);
  }

  void Write(const v1::FrameworkCollective& call, VotePolicy policy) {
    if (const v1::Contents& contents = call.contents(); contents.model() != 0) {
      Claim(Topic::kContents, HashOf(absl::StrJoin(contents.parameters(), ",")), contents.model());
    }
    WriteSizes(call);
    if (policy.tolerates_mismatch) return;
    Claim(Topic::kSignature, HashOf(call.signature()));
    const auto positive = [](std::uint64_t count) { return count > 0; };
    if (std::ranges::none_of(call.sends(), positive) &&
        std::ranges::none_of(call.receives(), positive)) {
      return;
    }
    Claim(Topic::kDtype, HashOf(call.dtype()));
    if (!call.has_common_shape()) return;
    std::vector sizes(call.common_shape().sizes().begin(), call.common_shape().sizes().end());
    std::erase(sizes, 1);
    Claim(Topic::kShape, HashOf(absl::StrJoin(sizes, ",")), sizes.size());
  }

 private:
  // A weight is odd, so that multiplying by it loses nothing.
  static std::uint64_t SenderWeight(std::uint32_t member) {
    return HashOf(absl::StrCat("s", member)) | 1U;
  }
  static std::uint64_t ReceiverWeight(std::uint32_t member) {
    return HashOf(absl::StrCat("r", member)) | 1U;
  }

  // A call that gives a count for each member is one in which all members have the other role.
  void WriteSizes(const v1::FrameworkCollective& call) {
    v1::SizeSums& sums = *ballot_.mutable_sizes();
    if (!call.sends().empty()) sums.set_senders(SenderWeight(member_));
    if (!call.receives().empty()) sums.set_receivers(ReceiverWeight(member_));
    if (call.sends_size() == 1) sums.set_single_sends(sums.senders() * call.sends(0));
    if (call.receives_size() == 1) sums.set_single_receives(sums.receivers() * call.receives(0));
    std::uint64_t balance = 0;
    for (int to = 0; call.sends_size() > 1 && to < call.sends_size(); ++to) {
      balance += sums.senders() * ReceiverWeight(to) * call.sends(to);
    }
    for (int from = 0; call.receives_size() > 1 && from < call.receives_size(); ++from) {
      balance -= SenderWeight(from) * sums.receivers() * call.receives(from);
    }
    sums.set_listed_balance(balance);
  }

  std::uint32_t member_;
  v1::Ballot& ballot_;
};

void MergeSizes(const v1::SizeSums& later, v1::SizeSums& sums) {
  sums.set_listed_balance(sums.listed_balance() + later.listed_balance());
  sums.set_single_sends(sums.single_sends() + later.single_sends());
  sums.set_single_receives(sums.single_receives() + later.single_receives());
  sums.set_senders(sums.senders() + later.senders());
  sums.set_receivers(sums.receivers() + later.receivers());
}

void MergeFollowers(const v1::Ballot& later, v1::Ballot& ballot) {
  if (ballot.following() == 0 || later.fewest_followed() <= ballot.fewest_followed()) {
    ballot.set_fewest_followed(later.fewest_followed());
    ballot.set_last_joined(later.last_joined());
  }
  ballot.set_following(ballot.following() + later.following());
  ballot.set_uncounted(ballot.uncounted() + later.uncounted());
  ballot.mutable_refusing_uneven()->MergeFrom(later.refusing_uneven());
}

void MergeRuns(v1::Ballot& later, v1::Ballot& ballot) {
  for (v1::Run& run : *later.mutable_runs()) {
    if (ballot.runs().empty() || ballot.runs().rbegin()->value() != run.value()) {
      *ballot.add_runs() = std::move(run);
    } else {
      v1::Run& last = *ballot.mutable_runs()->rbegin();
      last.set_members(last.members() + run.members());
    }
  }
}

// The claims have shown that the two ballots have the same parameter sets, unless one has none.
void MergeSets(v1::Ballot& later, std::uint32_t first_later, v1::Ballot& ballot) {
  if (ballot.sets().empty()) {
    ballot.mutable_sets()->Swap(later.mutable_sets());
    ballot.mutable_launch_order()->Swap(later.mutable_launch_order());
    for (v1::SetTally& tally : *ballot.mutable_sets()) PrependFollowers(tally);
    return;
  }
  for (int i = 0; i < ballot.sets_size(); ++i) {
    i < later.sets_size() ? MergeTally(later.sets(i), first_later, *ballot.mutable_sets(i))
                          : AppendFollowers(first_later, *ballot.mutable_sets(i));
  }
}

}  // namespace

v1::Ballot BallotOf(const v1::Operation& operation, std::uint32_t member, VotePolicy policy) {
  v1::Ballot ballot;
  BallotWriter writer(member, ballot);
  std::uint64_t kind = IsStepOrFollow(operation) ? v1::Operation::kStep : operation.kind_case();
  if (operation.has_register_set()) {
    writer.Claim(Topic::kParameters, HashOf(operation.register_set().parameters()));
    writer.Claim(Topic::kBuffers, HashOf(operation.register_set().buffers()));
  } else if (operation.has_step()) {
    writer.Write(operation.step());
  } else if (operation.has_follow()) {
    writer.Write(operation.follow());
  } else if (operation.has_framework_collective()) {
    writer.Write(operation.framework_collective(), policy);
  } else if (operation.has_collective()) {
    kind = HashOf(CollectiveSignature(operation.collective()));
    if (operation.collective().kind() == v1::COLLECTIVE_KIND_GATHER) {
      *ballot.add_shapes() = operation.collective().shape();
    }
  } else {
    v1::Run& run = *ballot.add_runs();
    run.set_value(operation.exchange().value());
    run.set_members(1);
  }
  writer.Claim(Topic::kOperation, kind);
  return ballot;
}

absl::Status ValidateBallot(const v1::Ballot& ballot, std::uint32_t group_size) {
  if (!FindClaim(ballot, SubjectOf(Topic::kOperation))) return Malformed("it names no operation");
  for (const v1::SetTally& tally : ballot.sets()) {
    if (!std::ranges::all_of(tally.arrival_sums(),
                             [&](double sum) { return sum >= 0 && sum <= group_size; })) {
      return Malformed("a sum of positions is out of range");
    }
    for (const v1::MemberRows& rows : tally.rows()) {
      if (rows.member() >= group_size || rows.gradient().parameter() >= kMaxParameters) {
        return Malformed("a sparse gradient is out of range");
      }
    }
  }
  return absl::OkStatus();
}

std::optional<v1::Refusal> MergeBallot(v1::Ballot later, std::uint32_t first_later,
                                       v1::Ballot& ballot) {
  for (const v1::Claim& claim : later.claims()) {
    if (auto refusal = AddClaim(claim.subject(), claim.value(), claim.member(), ballot)) {
      return refusal;
    }
  }
  if (later.has_sizes()) MergeSizes(later.sizes(), *ballot.mutable_sizes());
  if (later.following() > 0) MergeFollowers(later, ballot);
  MergeSets(later, first_later, ballot);
  ballot.set_timed(ballot.timed() + later.timed());
  ballot.set_total_work_us(ballot.total_work_us() + later.total_work_us());
  if (later.longest_work_us() > ballot.longest_work_us()) {
    ballot.set_longest_work_us(later.longest_work_us());
    ballot.set_slowest_member(later.slowest_member());
  }
  ballot.mutable_shapes()->MergeFrom(later.shapes());
  MergeRuns(later, ballot);
  return std::nullopt;
}

bool SizesFit(const v1::SizeSums& sizes) {
  return sizes.listed_balance() + (sizes.single_sends() * sizes.receivers()) ==
         sizes.single_receives() * sizes.senders();
}

}  // namespace gradsync::internal
