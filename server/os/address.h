// A network address, as it is written on a command line.
#ifndef GRADSYNC_SERVER_OS_ADDRESS_H_
#define GRADSYNC_SERVER_OS_ADDRESS_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace gradsync::server {

struct Address {
  std::string ToString() const;

  std::string host;  // An IPv6 address keeps its brackets.
  std::uint16_t port = 0;
};

// Takes HOST:PORT and nothing else, in particular none of gRPC's URI schemes.
absl::StatusOr<Address> ParseAddress(const std::string& text);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_OS_ADDRESS_H_
