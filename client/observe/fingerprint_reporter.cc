#include "client/observe/fingerprint_reporter.h"

#include <utility>

#include "common/protocol.h"

namespace gradsync::internal {

bool FingerprintReporter::Claim() {
  if (group_.size() == 1) return false;
  const bool is_due =
      steps_ % kStepsPerFingerprint == 0 &&
      group_.coordinator()->ActionFor(v1::FINDING_KIND_REPLICA_DRIFT) != v1::ACTION_IGNORE;
  return (is_due || is_wanted_) && std::exchange(claimed_at_, steps_) != steps_;
}

void FingerprintReporter::Offer(v1::Fingerprint fingerprint) {
  if (fingerprint.between_steps()) {
    Send(std::move(fingerprint));
  } else {
    unsent_ = std::move(fingerprint);
  }
}

void FingerprintReporter::AddTo(v1::SetReport& report) {
  report.set_applied_bypassed(std::exchange(applied_bypassed_, false));
}

void FingerprintReporter::EndStep(const v1::SetVerdict& verdict) {
  ++steps_;
  is_wanted_ = verdict.wants_fingerprint();
  if (verdict.has_redeclared()) declared_at_ = steps_;
  if (auto fingerprint = std::exchange(unsent_, std::nullopt)) Send(*std::move(fingerprint));
}

void FingerprintReporter::Send(v1::Fingerprint fingerprint) {
  if (fingerprint.steps() < declared_at_) return;
  fingerprint.set_group(group_.handle());
  fingerprint.set_set(set_);
  v1::AttachRequest request;
  *request.mutable_fingerprint() = std::move(fingerprint);
  group_.coordinator()->Send(std::move(request));
}

}  // namespace gradsync::internal
