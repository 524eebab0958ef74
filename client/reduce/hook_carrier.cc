#include "client/reduce/hook_carrier.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/as_span.h"
#include "common/bitmap.h"
#include "common/status_macros.h"

namespace gradsync::internal {

absl::StatusOr<bool> HookCarrier::PrecedesReport() {
  if (!is_stateless_) return false;
  // A rank that is out of data learns of a step only from its verdict, so the others must wait too.
  GRADSYNC_ASSIGN_OR_RETURN(const bool is_in_join, hook_->IsInJoin());
  return !is_in_join;
}

absl::StatusOr<bool> HookCarrier::CanOverlap() {
  if (!overlaps_) return false;
  return PrecedesReport();
}

absl::Status HookCarrier::Launch(std::size_t position, const BucketSources& sources) {
  GRADSYNC_RETURN_IF_ERROR(hook_->AwaitIdle());
  const auto at = static_cast<int>(position);
  return hook_->Call(position, at == plan().buckets_size() - 1,
                     AsSpan(plan().buckets(at).parameters()), sources.is_zeros);
}

absl::Status HookCarrier::Finish(const DecidedStep& step) {
  GRADSYNC_RETURN_IF_ERROR(UpdatePlan(step));
  const auto is_late = [&](std::uint32_t index) { return TestBit(step.verdict.late(), index); };
  std::size_t position = 0;
  for (const v1::Bucket& bucket : plan().buckets()) {
    if (position >= step.launched || std::ranges::any_of(bucket.parameters(), is_late)) {
      GRADSYNC_RETURN_IF_ERROR(Launch(position, {.is_zeros = step.is_zeros}));
    }
    ++position;
  }
  // A hook divides by the group's size, but the verdict may leave some members out of the divisor.
  const double scale = static_cast<double>(step.group_size) / step.verdict.divisor();
  return hook_->Collect(position, step.results, scale);
}

absl::Status HookCarrier::UpdatePlan(const DecidedStep& step) {
  if (is_redeclared_) {
    const Specs& specs = step.parameters.specs();
    if (const auto removed = plan_.FirstRemoved(specs); removed && !is_stateless_) {
      return absl::UnimplementedError(
          absl::StrCat(*removed, " was removed, resized or converted, but the hook ",
                       step.parameters.averaging().hook(),
                       " has state, which freezes its buckets; wrap the model again"));
    }
    plan_.Redeclare(specs);
    is_redeclared_ = false;
  }
  if (plan_.Covers(step.results)) return absl::OkStatus();

  v1::Plan proposal;
  if (step.member == 0) {
    GRADSYNC_ASSIGN_OR_RETURN(const ParameterOrders orders, hook_->Orders());
    proposal = plan_.Propose(std::string(step.results), orders);
  }
  GRADSYNC_ASSIGN_OR_RETURN(const std::string shared,
                            step.share_first(proposal.SerializeAsString()));
  if (!proposal.ParseFromString(shared)) {
    return absl::InternalError("the first member's buckets for the hook could not be decoded");
  }
  plan_.Append(proposal);
  return absl::OkStatus();
}

}  // namespace gradsync::internal
