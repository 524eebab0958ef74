// The sockets of the vote: listening, and connecting to a `VoteAddress`. None of them blocks.
#ifndef GRADSYNC_CLIENT_VOTE_NET_SOCKETS_H_
#define GRADSYNC_CLIENT_VOTE_NET_SOCKETS_H_

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "client/base/fork_guard.h"
#include "common/descriptor.h"
#include "gradsync/v1/vote.pb.h"

namespace gradsync::internal {

// Owns a socket, and keeps it from forked children.
class Socket {
 public:
  explicit Socket(Descriptor descriptor)
      : descriptor_(std::move(descriptor)), guard_(descriptor_.get()) {}

  [[nodiscard]] int descriptor() const { return descriptor_.get(); }

 private:
  Descriptor descriptor_;
  ForkGuard guard_;
};

struct Listeners {
  std::vector<std::unique_ptr<Socket>> sockets;
  v1::VoteAddress address;
};

// Listens on a Unix socket and, unless `one_node`, on a TCP port of all interfaces. The address
// lists first the interfaces that GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME name.
absl::StatusOr<Listeners> Listen(bool one_node);

// Returns the next connection that `listener` has, or null.
std::unique_ptr<Socket> Accept(const Socket& listener);

// The ways to reach `address` from this process, best first. Each is a numeric host, or empty for
// the Unix socket.
std::vector<std::string> RoutesTo(const v1::VoteAddress& address);

// Begins to connect to `address` by one of RoutesTo(). The first write tells how that ended.
absl::StatusOr<std::unique_ptr<Socket>> Dial(const v1::VoteAddress& address,
                                             const std::string& route);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_VOTE_NET_SOCKETS_H_
