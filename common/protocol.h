// Facts about the worker stream that both sides rely on.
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
// Of one set. The same goes for its buffers.
inline constexpr int kMaxParameters = 1 << 18;
inline constexpr std::uint32_t kTagClasses = 256;
inline constexpr std::uint64_t kStepsPerFingerprint = 100;

inline bool IsAnswered(const v1::Operation& operation) {
  return !operation.has_framework_collective() || operation.framework_collective().blocking();
}

// This process's `Hello.pid_space`; empty if it cannot be told.
std::string PidSpace();

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_PROTOCOL_H_
