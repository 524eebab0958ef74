// Opens listening TCP sockets, and identifies the peers of their connections.
#ifndef GRADSYNC_SERVER_OS_SOCKETS_H_
#define GRADSYNC_SERVER_OS_SOCKETS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/descriptor.h"
#include "server/os/address.h"

namespace gradsync::server {

struct Listener {
  Address address;                  // If port 0 was asked for, this has the port that was picked.
  std::vector<Descriptor> sockets;  // Non-blocking; one for each IP address of the host name.
};

// Whether `address` resolves only to loopback addresses, so that no other host could reach it.
absl::StatusOr<bool> IsLoopback(const Address& address);

// Listens on each of this host's IP addresses that `address` resolves to, all on one port. "[::]"
// covers IPv4 too, and falls back on IPv4 where there is no IPv6. Fails with UNAVAILABLE.
absl::StatusOr<Listener> Listen(const Address& address);

// The address of the other end of a connected socket, as "10.0.0.1:80" or "::1:80". Empty if the
// socket is not connected.
std::string PeerOf(int socket);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_OS_SOCKETS_H_
