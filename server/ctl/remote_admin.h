// A coordinator, over gRPC.
#ifndef GRADSYNC_SERVER_CTL_REMOTE_ADMIN_H_
#define GRADSYNC_SERVER_CTL_REMOTE_ADMIN_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/tls.h"
#include "server/service/admin.h"

namespace gradsync::server {

struct Endpoint {
  std::string address;
  std::string admin_token;
  TlsFiles tls;
};

// Connects at the first call. A call that gets no answer fails with UNAVAILABLE within seconds.
absl::StatusOr<std::unique_ptr<Admin>> Dial(const Endpoint& endpoint);

// Asks gRPC's standard health service.
absl::Status CheckHealth(const Endpoint& endpoint);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CTL_REMOTE_ADMIN_H_
