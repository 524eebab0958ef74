// Resolves a coordinator's address with getaddrinfo(), as torchrun resolves its own. gRPC's
// resolver reads only /etc/hosts and DNS, so it misses names that a cluster serves in other ways.
#ifndef GRADSYNC_COMMON_RESOLVE_ADDRESS_H_
#define GRADSYNC_COMMON_RESOLVE_ADDRESS_H_

#include <string>

#include "absl/status/statusor.h"

namespace gradsync {

// Turns HOST:PORT into a gRPC target that lists the host's numeric addresses, with the preferred
// address first. Fails with UNAVAILABLE if the name does not resolve.
absl::StatusOr<std::string> ResolveTarget(const std::string& address);

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_RESOLVE_ADDRESS_H_
