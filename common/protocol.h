// Constants and rules of the protocol in worker.proto, on which the client and the coordinator must
// agree.
#ifndef GRADSYNC_COMMON_PROTOCOL_H_
#define GRADSYNC_COMMON_PROTOCOL_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>

#include "gradsync/v1/operation.pb.h"

namespace gradsync {

inline constexpr std::uint32_t kProtocolVersion = 2;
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

// Whether the coordinator answers `operation`. It answers all but the framework's non-blocking
// collectives.
inline bool IsAnswered(const v1::Operation& operation) {
  return !operation.has_framework_collective() || operation.framework_collective().blocking();
}

// Returns the value of `Hello.pid_space` for this process: a string that is equal for processes
// with the same kernel and PID namespace. Empty if /proc does not provide it.
std::string PidSpace();

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_PROTOCOL_H_
