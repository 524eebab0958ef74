// Constants and rules of the protocol in worker.proto, on which the client and the coordinator must
// agree.
#ifndef GRADSYNC_COMMON_PROTOCOL_H_
#define GRADSYNC_COMMON_PROTOCOL_H_

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>

#include "gradsync/v1/operation.pb.h"

namespace gradsync {

inline constexpr std::uint32_t kProtocolVersion = 3;
inline constexpr std::chrono::seconds kHeartbeatInterval{1};
inline constexpr int kMaxMessageBytes = 64 << 20;
inline constexpr std::size_t kMaxNameBytes = 1024;
// The most parameters that one parameter set may have, and separately the most buffers.
inline constexpr int kMaxParameters = 1 << 18;
// Point-to-point transfers whose tags are equal modulo this number are counted together.
inline constexpr std::uint32_t kTagClasses = 256;
// Ranks send a Fingerprint of a parameter set once in this many steps.
inline constexpr std::uint64_t kStepsPerFingerprint = 100;
// The most watched models that a rank declares again on a new stream, and that one record may name.
inline constexpr int kMaxWatchedModels = 64;

// How long a process keeps a message that is not urgent, to send it in one batch with later ones.
// That is longer in a larger job, so that no job sends more than about a thousand batches a second
// beyond its heartbeats.
constexpr std::chrono::milliseconds BatchDelay(int world_size) {
  using std::chrono::milliseconds;
  return std::clamp<milliseconds>(milliseconds(world_size), milliseconds(50), kHeartbeatInterval);
}

// Whether a rank waits for the answer to `operation`. It waits for all but the framework's
// non-blocking collectives.
inline bool IsAwaited(const v1::Operation& operation) {
  return !operation.has_framework_collective() || operation.framework_collective().blocking();
}

bool IsStepOrFollow(const v1::Operation& operation);

// The arguments of one of gradsync's own collectives that all members must agree on, as a string.
std::string CollectiveSignature(const v1::Collective& collective);

// Each returns a string that is equal for processes with the same kernel and the same namespace of
// that kind, or an empty one if /proc does not provide it. They are the values of `Hello.pid_space`
// and `VoteAddress.network`.
std::string PidSpace();
std::string NetworkSpace();

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_PROTOCOL_H_
