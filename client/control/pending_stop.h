// Decides when a stop that a rank has learned of takes effect, and with whose finding.
#ifndef GRADSYNC_CLIENT_CONTROL_PENDING_STOP_H_
#define GRADSYNC_CLIENT_CONTROL_PENDING_STOP_H_

#include <chrono>
#include <optional>
#include <vector>

#include "gradsync/v1/worker.pb.h"

namespace gradsync::internal {

// There are two reasons to hold a stop back.
//
// A rank that finds by itself that the job cannot go on has a *suspicion*. The coordinator sees all
// ranks and words a better finding, so it gets a few seconds for that, unless it is away.
//
// The coordinator may stop a job that is able to go on, as for drift or at an operator's request.
// Such a stop waits for the next vote, so that all ranks raise at the same operation.
//
// Has no threads, clock or I/O. Not thread-safe.
class PendingStop {
 public:
  // What the rank must do now.
  struct Due {
    std::optional<v1::Finding> stop;
    bool is_from_coordinator = false;
    std::vector<v1::AttachRequest> messages;  // For the coordinator.
  };

  // Takes the coordinator's stop.
  void Confirm(const v1::Finding& finding);
  // Takes this rank's own reason to stop. Only the first counts.
  void Suspect(const v1::Finding& finding);
  // Takes a stop that has taken effect on another rank. It replaces this rank's suspicion.
  void HearFromPeer(const v1::Finding& finding);
  // Notes that this rank cannot go on, so that there is no vote to wait for.
  void Block() { is_blocked_ = true; }

  // `elapsed` is the time since the previous call, without any in which the rank was suspended.
  Due Check(std::chrono::milliseconds elapsed, bool coordinator_is_away);

  // The coordinator's stop, if that has come.
  [[nodiscard]] const std::optional<v1::Finding>& confirmed() const { return confirmed_; }

 private:
  std::optional<v1::Finding> confirmed_;
  std::optional<v1::Finding> suspected_;
  std::chrono::milliseconds confirmed_for_{};
  std::chrono::milliseconds suspected_for_{};
  bool is_blocked_ = false;
  bool is_from_peer_ = false;
  bool has_told_of_loss_ = false;
  bool has_told_of_stop_ = false;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_CONTROL_PENDING_STOP_H_
