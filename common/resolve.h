// Resolves a coordinator's address as torchrun resolves its own, with getaddrinfo(). gRPC's own
// resolver reads only /etc/hosts and DNS, so it misses names that a cluster serves in other ways.
#ifndef GRADSYNC_COMMON_RESOLVE_H_
#define GRADSYNC_COMMON_RESOLVE_H_

#include <string>

#include "absl/status/statusor.h"

namespace gradsync {

// Turns HOST:PORT into a gRPC target that lists the host's numeric addresses, the preferred one
// first. UNAVAILABLE if the host has none.
absl::StatusOr<std::string> ResolveTarget(const std::string& address);

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_RESOLVE_H_
