// Keeps forked children, such as DataLoader workers, from holding gradsync's connections open. If a
// child kept a socket open, the peers would not notice that this process had died.
#ifndef GRADSYNC_CLIENT_BASE_FORK_GUARD_H_
#define GRADSYNC_CLIENT_BASE_FORK_GUARD_H_

#include <sys/socket.h>

#include <functional>
#include <vector>

namespace gradsync::internal {

// While a ForkGuard lives, a forked child finds /dev/null in place of each guarded socket. If a
// guarded socket is closed and its descriptor reused, the new file is left alone.
class ForkGuard {
 public:
  using Filter = std::function<bool(const sockaddr_storage& local, const sockaddr_storage& peer)>;

  // Guards each connected socket that is open now, and whose two addresses `filter` accepts.
  // Sockets are chosen by address because gRPC and Gloo do not reveal their descriptors.
  explicit ForkGuard(const Filter& filter);
  // Guards one socket, which must have been opened with SOCK_CLOEXEC.
  explicit ForkGuard(int descriptor);
  ~ForkGuard();

  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
};

// Returns the port of an IPv4 or IPv6 address, and zero for any other kind of address.
int PortOf(const sockaddr_storage& address);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_BASE_FORK_GUARD_H_
