// The methods of Job that take what a rank or a launcher has seen by itself.

#include "common/status_macros.h"
#include "common/text.h"
#include "server/core/findings/evidence.h"
#include "server/core/job/job.h"
#include "server/core/state/validation.h"

namespace gradsync::server {

absl::Status Job::OnObservation(std::uint32_t rank, const v1::AttachRequest& message, Time now,
                                EventOutcome& outcome) {
  switch (message.kind_case()) {
    case v1::AttachRequest::kDeviceClaim: {
      const v1::DeviceClaim& claim = message.device_claim();
      GRADSYNC_ASSIGN_OR_RETURN(const Membership membership,
                                groups_.MembershipOf(rank, claim.group()));
      detectors_.OnDeviceClaim(rank, *membership.group, claim, outcome);
      return absl::OkStatus();
    }
    case v1::AttachRequest::kNonFinite: {
      const v1::NonFinite& seen = message.non_finite();
      GRADSYNC_RETURN_IF_ERROR(ValidateNonFinite(seen));
      GRADSYNC_ASSIGN_OR_RETURN(const Membership membership,
                                groups_.MembershipOf(rank, seen.group()));
      detectors_.OnNonFinite(rank, *membership.group, seen, now);
      return absl::OkStatus();
    }
    case v1::AttachRequest::kNonFiniteUpdate: {
      const v1::NonFiniteUpdate& update = message.non_finite_update();
      GRADSYNC_RETURN_IF_ERROR(ValidateNonFiniteUpdate(update));
      GRADSYNC_ASSIGN_OR_RETURN(const Membership membership,
                                groups_.MembershipOf(rank, update.group()));
      detectors_.OnNonFiniteUpdate(rank, *membership.group, update, now);
      return absl::OkStatus();
    }
    case v1::AttachRequest::kDataParallelUse:
      detectors_.OnDataParallelUse(rank, message.data_parallel_use(), outcome);
      return absl::OkStatus();
    case v1::AttachRequest::kWatchedModel:
      GRADSYNC_RETURN_IF_ERROR(ValidateWatchedModel(message.watched_model()));
      detectors_.OnWatchedModel(message.watched_model());
      return absl::OkStatus();
    case v1::AttachRequest::kReplicaCheck: {
      const v1::ReplicaCheck& check = message.replica_check();
      GRADSYNC_RETURN_IF_ERROR(ValidateReplicaCheck(check));
      GRADSYNC_ASSIGN_OR_RETURN(const Membership membership,
                                groups_.MembershipOf(rank, check.group()));
      detectors_.OnReplicaCheck(rank, *membership.group, check, outcome);
      return absl::OkStatus();
    }
    case v1::AttachRequest::kUnreducedUpdate:
      detectors_.OnUnreducedUpdate(rank, message.unreduced_update(), outcome);
      return absl::OkStatus();
    case v1::AttachRequest::kBatchDigest: {
      const v1::BatchDigest& batches = message.batch_digest();
      GRADSYNC_ASSIGN_OR_RETURN(const Membership membership,
                                groups_.MembershipOf(rank, batches.group()));
      detectors_.OnBatchDigest(rank, *membership.group, batches, outcome);
      return absl::OkStatus();
    }
    case v1::AttachRequest::kRepeatedOrder:
      detectors_.OnRepeatedOrder(rank, message.repeated_order(), outcome);
      return absl::OkStatus();
    default:
      return Unexpected(message, "rank");
  }
}

void Job::OnRecovery(const v1::RecoveryReport& report, Time now, Effects& effects) {
  if (report.has_resumed_step()) {
    origin_.job.set_resumed_step(report.resumed_step());
    origin_.job.set_lost_ms(report.lost_ms());
  }
  const std::string summary = Clip(report.summary(), kMaxTextBytes);
  const v1::Severity severity =
      report.has_resumed_step() ? v1::SEVERITY_NOTE : v1::SEVERITY_WARNING;
  Publish({.finding = NewFinding(v1::FINDING_KIND_RECOVERY, severity, summary, {}, roster_),
           .fold_key = summary,
           .adjustable = false,
           .quiet = true},
          now, effects);
}

}  // namespace gradsync::server
