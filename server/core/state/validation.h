// Checks of everything that a stream sends. Once a message has passed, its indices are in range and
// its sizes cannot overflow. Every error is INVALID_ARGUMENT, unless stated, and says what is
// wrong.
#ifndef GRADSYNC_SERVER_CORE_STATE_VALIDATION_H_
#define GRADSYNC_SERVER_CORE_STATE_VALIDATION_H_

#include <cstdint>

#include "absl/status/status.h"
#include "common/validation.h"
#include "gradsync/v1/worker.pb.h"
#include "server/core/base/limits.h"

namespace gradsync::server {

class ParameterSet;

// The error for a kind of message that this `sender`, such as "rank", may not send.
absl::Status Unexpected(const v1::AttachRequest& message, const char* sender);

// Both return FAILED_PRECONDITION for another protocol version.
absl::Status ValidateHello(const v1::Hello& hello);
absl::Status ValidateLauncherHello(const v1::LauncherHello& hello);

absl::Status ValidateOpenGroup(const v1::OpenGroup& open, std::uint32_t sender,
                               std::uint32_t world_size);

// Leaves out the contents of a step's reports, which ValidateReport() checks.
absl::Status ValidateOperation(const v1::Operation& operation, std::uint32_t group_size);

absl::Status ValidateResumedSet(const v1::ResumedSet& set);
// Leaves out `resumed.open`.
absl::Status ValidateResumedGroup(const v1::ResumedGroup& resumed, std::uint32_t group_size);

absl::Status ValidateTransfer(const v1::PeerTransfer& transfer, std::uint32_t world_size);

absl::Status ValidateNonFinite(const v1::NonFinite& seen);
absl::Status ValidateNonFiniteUpdate(const v1::NonFiniteUpdate& update);

absl::Status ValidateWatchedModel(const v1::WatchedModel& model);
absl::Status ValidateBackwardRecord(const v1::BackwardRecord& record);
absl::Status ValidateReplicaCheck(const v1::ReplicaCheck& check);

// Checks a report against the current parameters of `set`.
absl::Status ValidateReport(const v1::SetReport& report, const ParameterSet& set);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_VALIDATION_H_
