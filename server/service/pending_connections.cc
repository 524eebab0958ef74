#include "server/service/pending_connections.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <utility>

#include "common/descriptor.h"
#include "server/core/base/limits.h"
#include "server/os/sockets.h"

namespace gradsync::server {
namespace {

ino_t InodeOf(int socket) {
  struct stat info = {};
  return fstat(socket, &info) == 0 && S_ISSOCK(info.st_mode) ? info.st_ino : 0;
}

}  // namespace

void PendingConnections::Add(int socket, Time now) {
  Connection connection{PeerOf(socket), socket, InodeOf(socket), now};
  const MutexLock lock(mutex_);
  const auto entered = connections_.insert(connections_.end(), std::move(connection));
  by_peer_.emplace(entered->peer, entered);
  if (connections_.size() > capacity_) EvictOldest();
}

void PendingConnections::MarkAuthenticated(const std::string& peer) {
  const MutexLock lock(mutex_);
  while (const auto entry = by_peer_.extract(peer)) connections_.erase(entry.mapped());
}

void PendingConnections::Expire(Time now) {
  const MutexLock lock(mutex_);
  while (!connections_.empty() && now - connections_.front().since >= kHelloDeadline) EvictOldest();
}

void PendingConnections::EvictOldest() {
  const auto oldest = connections_.begin();
  const Connection& connection = *oldest;
  // The socket's owner may close it at any moment, and its number may be reused. So duplicate the
  // descriptor, and check and shut down the duplicate, which nobody else can close. The first check
  // avoids duplicating a regular file: closing that duplicate would drop this process's POSIX locks
  // on the file, such as SQLite's.
  if (InodeOf(connection.socket) == connection.inode) {
    const Descriptor copy(fcntl(connection.socket, F_DUPFD_CLOEXEC, 0));
    if (copy && InodeOf(copy.get()) == connection.inode) {
      shutdown(copy.get(), SHUT_RDWR);
      counters_.Count(Refusal::kUnregistered);
    }
  }
  const auto [first, last] = by_peer_.equal_range(connection.peer);
  by_peer_.erase(
      std::find_if(first, last, [&](const auto& entry) { return entry.second == oldest; }));
  connections_.pop_front();
}

}  // namespace gradsync::server
