// gradsyncctl's gRPC client of a running coordinator.
#ifndef GRADSYNC_SERVER_CTL_REMOTE_ADMIN_H_
#define GRADSYNC_SERVER_CTL_REMOTE_ADMIN_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/tls.h"
#include "server/service/admin.h"

namespace gradsync::server {

// A coordinator's address, and the credentials to use there.
struct Endpoint {
  std::string address;
  std::string admin_token;
  TlsFiles tls;
};

// Returns an Admin that calls the coordinator at `endpoint`. It connects on its first call. A call
// that gets no answer fails with UNAVAILABLE within seconds.
absl::StatusOr<std::unique_ptr<Admin>> Dial(const Endpoint& endpoint);

// Returns OK if the coordinator is serving, according to gRPC's standard health service. Needs no
// token.
absl::Status CheckHealth(const Endpoint& endpoint);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CTL_REMOTE_ADMIN_H_
