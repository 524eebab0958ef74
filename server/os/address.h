// A network address, as it is written on a command line.
#ifndef GRADSYNC_SERVER_OS_ADDRESS_H_
#define GRADSYNC_SERVER_OS_ADDRESS_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace gradsync::server {

struct Address {
  // Returns HOST:PORT.
  std::string ToString() const;

  std::string host;  // An IPv6 address keeps its brackets.
  std::uint16_t port = 0;
};

// Parses HOST:PORT, without resolving the host. Anything else, including gRPC's URI schemes such as
// "unix:/path", fails with INVALID_ARGUMENT.
absl::StatusOr<Address> ParseAddress(const std::string& text);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_OS_ADDRESS_H_
