#include "client/control/local_findings.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/rank_text.h"
#include "common/text.h"

namespace gradsync::internal {
namespace {

v1::Finding LocalStop(v1::FindingKind kind, std::string summary, const std::string& advice,
                      std::uint32_t rank, const std::string& seen) {
  v1::Finding finding;
  finding.set_kind(kind);
  finding.set_severity(v1::SEVERITY_STOP);
  finding.set_summary(std::move(summary));
  v1::Evidence& evidence = *finding.add_evidence();
  evidence.add_ranks(rank);
  evidence.set_observation(seen);
  finding.set_advice(
      absl::StrCat(advice, advice.empty() ? "" : " ",
                   "The ranks found this among themselves, without the coordinator's "
                   "view of the whole job."));
  return finding;
}

struct Wording {
  v1::FindingKind kind;
  std::string summary;
  std::string advice = {};
};

// `who` names the refusal's ranks.
Wording WordingOf(v1::RefusalReason reason, const std::string& who) {
  switch (reason) {
    case v1::REFUSAL_REASON_OPERATIONS_DIFFER:
      return {v1::FINDING_KIND_OPERATION_MISMATCH, "the operations of " + who + " do not match.",
              "Every rank must make the same calls in the same order, with matching arguments."};
    case v1::REFUSAL_REASON_MODELS_DIFFER:
      return {
          v1::FINDING_KIND_MODEL_MISMATCH, "the models of " + who + " differ.",
          "Every rank must build the same model, and make any change to it before the same step."};
    case v1::REFUSAL_REASON_LATE_GRADIENT:
      return {v1::FINDING_KIND_LATE_GRADIENT,
              "a gradient would have to be sent again, but was averaged in place.",
              "Turn gradient_as_bucket_view off."};
    case v1::REFUSAL_REASON_MISSING_GRADIENT:
      return {
          v1::FINDING_KIND_MISSING_GRADIENT,
          "a parameter had no gradient on some rank, and the job's policy is to stop for that."};
    case v1::REFUSAL_REASON_MEMBER_DIED:
      return {v1::FINDING_KIND_RANK_DIED, who + " closed its connections without a goodbye.",
              "See its own output, and the kernel's log on its host."};
    case v1::REFUSAL_REASON_MEMBER_RAISED:
      return {v1::FINDING_KIND_RANK_LEFT, who + " raised an error, while other ranks needed it.",
              "Start with that rank's own output."};
    case v1::REFUSAL_REASON_MEMBER_FINISHED:
      return {v1::FINDING_KIND_RANK_LEFT, who + " finished, while other ranks needed it.",
              "If its data ran out first, use the model's join()."};
    case v1::REFUSAL_REASON_MEMBER_UNREACHABLE:
      return {v1::FINDING_KIND_RANK_SILENT, who + " cannot be reached.",
              "If it still runs, check the firewall. GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME "
              "chooses the network to try first."};
    case v1::REFUSAL_REASON_STOPPED:
      return {v1::FINDING_KIND_ABORTED, "another rank has heard that the job is stopped."};
    default:
      return {v1::FINDING_KIND_PROTOCOL_ERROR,
              "the vote cannot go on" + (who == "the ranks" ? "." : " with " + who + ".")};
  }
}

}  // namespace

std::string DescribeActivity(const v1::Operation& operation) {
  if (operation.has_register_set()) {
    return "the registration of " + Quote(operation.register_set().name());
  }
  if (operation.has_step()) return "the end of backward";
  if (operation.has_follow()) return "join(), out of data and following the next step";
  if (operation.has_collective()) return "a collective";
  if (operation.has_exchange()) return "the set-up of a transport";
  const v1::FrameworkCollective& call = operation.framework_collective();
  return call.call_site().empty() ? call.description()
                                  : absl::StrCat(call.description(), " (", call.call_site(), ")");
}

v1::Finding RefusalFinding(const v1::Refusal& refusal, std::uint32_t rank,
                           const std::string& activity) {
  std::vector<std::uint32_t> ranks(refusal.members().begin(), refusal.members().end());
  std::ranges::sort(ranks);
  const Wording wording =
      WordingOf(refusal.reason(), ranks.empty() ? "the ranks" : NameRanks(ranks));
  v1::Finding finding =
      LocalStop(wording.kind, wording.summary, wording.advice, rank, "at " + activity);
  for (const std::uint32_t culprit : ranks) finding.add_culprits()->set_rank(culprit);
  if (!refusal.detail().empty()) {
    v1::Evidence& evidence = *finding.add_evidence();
    evidence.mutable_ranks()->Add(ranks.begin(), ranks.end());
    evidence.set_observation(refusal.detail());
  }
  return finding;
}

v1::Finding TimeoutFinding(std::chrono::milliseconds waited, std::uint32_t rank,
                           const std::string& activity) {
  return LocalStop(
      v1::FINDING_KIND_STALL,
      absl::StrCat("rank ", rank, " has waited ", DescribeDuration(waited), " for other ranks."),
      "If they are merely slow, raise GRADSYNC_TIMEOUT.", rank, "waiting at " + activity);
}

v1::Finding UpdateFinding(const v1::AttachRequest& request, std::uint32_t rank) {
  if (!request.has_non_finite_update()) {
    return LocalStop(
        v1::FINDING_KIND_UNAVERAGED_GRADIENT,
        absl::StrCat("an update on rank ", rank, " misses gradients that nothing has averaged."),
        "Run the last backward before each optimizer step outside no_sync.", rank,
        "at an optimizer's step");
  }
  const v1::NonFiniteUpdate& update = request.non_finite_update();
  const bool is_prevented = update.outcome() == v1::UPDATE_OUTCOME_PREVENTED;
  v1::Finding finding = LocalStop(
      v1::FINDING_KIND_NON_FINITE,
      absl::StrCat(
          "the gradient of ", update.parameter().empty() ? "a parameter" : update.parameter(),
          " has NaN or infinity, at step ", update.step(), " of ", Quote(update.model()), "."),
      "", rank,
      is_prevented ? "stopped before the optimizer applied it" : "the optimizer applied it");
  if (!update.parameter().empty()) finding.add_parameters(update.parameter());
  finding.set_spoils_weights(!is_prevented);
  return finding;
}

}  // namespace gradsync::internal
