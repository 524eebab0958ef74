#include "client/control/pending_stop.h"

#include <utility>

namespace gradsync::internal {
namespace {

constexpr std::chrono::milliseconds kLongestWaitForVote{500};
constexpr std::chrono::seconds kLongestWaitForFinding{5};
// A launcher reports a death sooner than this, and can say how the rank died.
constexpr std::chrono::seconds kLongestWaitForLauncher{1};

// Whether the ranks of a job that has this stop are probably still training.
bool LeavesJobRunning(const v1::Finding& finding) {
  switch (finding.kind()) {
    case v1::FINDING_KIND_ABORTED:
    case v1::FINDING_KIND_BYPASS:
    case v1::FINDING_KIND_REPEATED_DATA:
    case v1::FINDING_KIND_REPLICA_DRIFT:
    case v1::FINDING_KIND_STRAGGLER:
      return true;
    default:
      return false;
  }
}

}  // namespace

void PendingStop::Confirm(const v1::Finding& finding) {
  if (!confirmed_) confirmed_ = finding;
}

void PendingStop::Suspect(const v1::Finding& finding) {
  is_blocked_ = true;
  if (!suspected_) suspected_ = finding;
}

void PendingStop::HearFromPeer(const v1::Finding& finding) {
  if (std::exchange(is_from_peer_, true)) return;
  suspected_ = finding;
  suspected_->set_severity(v1::SEVERITY_STOP);
}

PendingStop::Due PendingStop::Check(std::chrono::milliseconds elapsed, bool coordinator_is_away) {
  Due due;
  if (confirmed_) {
    confirmed_for_ += elapsed;
    if (is_blocked_ || !LeavesJobRunning(*confirmed_) || confirmed_for_ >= kLongestWaitForVote) {
      due = {.stop = confirmed_, .is_from_coordinator = true};
    }
    return due;
  }
  if (!suspected_) return due;
  suspected_for_ += elapsed;
  if (coordinator_is_away || suspected_for_ >= kLongestWaitForFinding) due.stop = suspected_;

  // Without a launcher, only a peer can tell the coordinator that a rank is dead and not cut off.
  const v1::FindingKind kind = suspected_->kind();
  if ((kind == v1::FINDING_KIND_RANK_DIED || kind == v1::FINDING_KIND_RANK_SILENT) && !due.stop &&
      !is_from_peer_ && suspected_for_ >= kLongestWaitForLauncher &&
      !std::exchange(has_told_of_loss_, true)) {
    due.messages.emplace_back().mutable_transport_failure()->set_error(
        suspected_->evidence().rbegin()->observation());
  }
  // A finding with a number has come from a coordinator, which need not be told by every rank.
  const bool is_news =
      suspected_->number() == 0 && (is_from_peer_ || kind == v1::FINDING_KIND_PROTOCOL_ERROR);
  if ((due.stop || is_news) && !std::exchange(has_told_of_stop_, true)) {
    *due.messages.emplace_back().mutable_stop() = *suspected_;
  }
  return due;
}

}  // namespace gradsync::internal
