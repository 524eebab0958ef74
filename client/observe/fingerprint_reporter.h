// Says when a parameter set's values are due to be fingerprinted, and sends each fingerprint to the
// coordinator, which compares the ranks' to find replicas that have drifted apart.
#ifndef GRADSYNC_CLIENT_OBSERVE_FINGERPRINT_REPORTER_H_
#define GRADSYNC_CLIENT_OBSERVE_FINGERPRINT_REPORTER_H_

#include <cstdint>
#include <optional>

#include "client/control/group_client.h"
#include "gradsync/v1/observation.pb.h"
#include "gradsync/v1/operation.pb.h"

namespace gradsync::internal {

// One thread at a time.
class FingerprintReporter {
 public:
  // `group` must outlive the reporter. `set` is the parameter set's id in that group.
  FingerprintReporter(GroupClient& group, std::uint32_t set) : group_(group), set_(set) {}

  // True once before the first step, after every kStepsPerFingerprint steps, and after a verdict
  // that asks for a fingerprint. The caller may then Offer() one, at once or when a GPU has
  // computed it. Always false in a group of one.
  bool Claim();

  // Sends `fingerprint` at the end of the next step, or at once if it says `between_steps`.
  void Offer(v1::Fingerprint fingerprint);

  // An optimizer has applied gradients that bypassed the wrapper. The next report says so, and the
  // coordinator then asks for fingerprints to see whether the replicas have parted.
  void NoteBypassedUpdate() { applied_bypassed_ = true; }
  void AddTo(v1::SetReport& report);

  void EndStep(const v1::SetVerdict& verdict);

 private:
  void Send(v1::Fingerprint fingerprint);

  GroupClient& group_;
  const std::uint32_t set_;
  std::uint64_t steps_ = 0;
  // The step count at which the present parameters were agreed. A fingerprint of fewer steps is of
  // other parameters, and is dropped.
  std::uint64_t declared_at_ = 0;
  std::optional<std::uint64_t> claimed_at_;
  std::optional<v1::Fingerprint> unsent_;
  bool is_wanted_ = false;  // By the last verdict.
  bool applied_bypassed_ = false;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_OBSERVE_FINGERPRINT_REPORTER_H_
