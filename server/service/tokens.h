// Who may call what.
#ifndef GRADSYNC_SERVER_SERVICE_TOKENS_H_
#define GRADSYNC_SERVER_SERVICE_TOKENS_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace gradsync::server {

// An empty token lets everyone in.
struct Tokens {
  // `authorization` is that header's value: "Bearer TOKEN", or "Basic" with the token as password.
  // UNAUTHENTICATED says what is wrong, and quotes nothing.
  absl::Status CheckWorker(std::string_view authorization) const;
  absl::Status CheckAdmin(std::string_view authorization) const;

  std::string worker;
  std::string admin;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_SERVICE_TOKENS_H_
