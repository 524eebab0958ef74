// Keeps gRPC from writing to standard error. Include this only from a target that links gRPC.
#ifndef GRADSYNC_COMMON_GRPC_LOG_H_
#define GRADSYNC_COMMON_GRPC_LOG_H_

#include <grpc/support/log.h>

#if __has_include(<grpcpp/version_info.h>)
#include <grpcpp/version_info.h>
#endif
#if GRPC_CPP_VERSION_MINOR >= 65
#include "absl/log/globals.h"
#endif

namespace gradsync {

// Recent versions of gRPC log through Abseil, so this silences that too. Only a program that has an
// Abseil of its own may call it, and so not the C++ client library.
inline void SilenceGrpcLog() {
#if GRPC_CPP_VERSION_MINOR >= 65
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
#else
  gpr_set_log_function([](gpr_log_func_args* /*entry*/) {});
#endif
}

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_GRPC_LOG_H_
