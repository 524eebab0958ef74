// Listening sockets.
#ifndef GRADSYNC_SERVER_OS_SOCKETS_H_
#define GRADSYNC_SERVER_OS_SOCKETS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/os/address.h"
#include "server/os/descriptor.h"

namespace gradsync::server {

struct Listener {
  Address address;                  // With the port that was picked, if zero was asked for.
  std::vector<Descriptor> sockets;  // One for each address that the host has. They do not block.
};

// Whether only this host could reach `address`.
absl::StatusOr<bool> IsLoopback(const Address& address);

// "[::]" covers IPv4 too, and falls back on it where there is no IPv6.
absl::StatusOr<Listener> Listen(const Address& address);

// The other end of a connection, as "10.0.0.1:80" or "::1:80". Empty if it has gone.
std::string PeerOf(int socket);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_OS_SOCKETS_H_
