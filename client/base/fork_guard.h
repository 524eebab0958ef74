// Keeps forked children, such as DataLoader workers, from holding our connections open, which
// would hide this process's death from its peers.
#ifndef GRADSYNC_CLIENT_BASE_FORK_GUARD_H_
#define GRADSYNC_CLIENT_BASE_FORK_GUARD_H_

#include <sys/socket.h>

#include <functional>
#include <vector>

namespace gradsync::internal {

// While it lives, a forked child finds /dev/null in place of the guarded sockets. A descriptor that
// has since been closed and reused is left alone.
class ForkGuard {
 public:
  using Filter = std::function<bool(const sockaddr_storage& local, const sockaddr_storage& peer)>;

  // Guards the connected sockets that are open now and that `filter` accepts.
  explicit ForkGuard(const Filter& filter);
  ~ForkGuard();

  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
};

// The port of an IPv4 or IPv6 address; zero for any other.
int PortOf(const sockaddr_storage& address);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_BASE_FORK_GUARD_H_
