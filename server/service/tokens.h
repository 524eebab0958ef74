// Checks the tokens that clients present. Ranks and launchers need the worker token, and operators
// need the admin token.
#ifndef GRADSYNC_SERVER_SERVICE_TOKENS_H_
#define GRADSYNC_SERVER_SERVICE_TOKENS_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace gradsync::server {

// The tokens that a daemon expects. If one is empty, its check passes for every caller.
struct Tokens {
  // `authorization` is the value of a request's Authorization header: "Bearer TOKEN", or HTTP Basic
  // credentials with the token as the password. A failure is UNAUTHENTICATED, and its message never
  // quotes a token.
  absl::Status CheckWorker(std::string_view authorization) const;
  absl::Status CheckAdmin(std::string_view authorization) const;

  std::string worker;
  std::string admin;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_SERVICE_TOKENS_H_
