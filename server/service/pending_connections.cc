#include "server/service/pending_connections.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <utility>

#include "server/core/base/limits.h"
#include "server/os/descriptor.h"
#include "server/os/sockets.h"

namespace gradsync::server {
namespace {

ino_t InodeOf(int socket) {
  struct stat info = {};
  return fstat(socket, &info) == 0 && S_ISSOCK(info.st_mode) ? info.st_ino : 0;
}

}  // namespace

void PendingConnections::Enter(int socket, Time now) {
  Guest guest{PeerOf(socket), socket, InodeOf(socket), now};
  const std::scoped_lock lock(mutex_);
  const auto entered = guests_.insert(guests_.end(), std::move(guest));
  by_peer_.emplace(entered->peer, entered);
  if (guests_.size() > capacity_) EvictOldest();
}

void PendingConnections::Register(const std::string& peer) {
  const std::scoped_lock lock(mutex_);
  while (const auto entry = by_peer_.extract(peer)) guests_.erase(entry.mapped());
}

void PendingConnections::Expire(Time now) {
  const std::scoped_lock lock(mutex_);
  while (!guests_.empty() && now - guests_.front().since >= kHelloDeadline) EvictOldest();
}

void PendingConnections::EvictOldest() {
  const Guest& guest = guests_.front();
  // The copy cannot become another connection between the check and the shutdown. The check before
  // it avoids closing a copy of a file, which would drop the process's locks on that file.
  if (InodeOf(guest.socket) == guest.inode) {
    const Descriptor copy(fcntl(guest.socket, F_DUPFD_CLOEXEC, 0));
    if (copy && InodeOf(copy.get()) == guest.inode) {
      shutdown(copy.get(), SHUT_RDWR);
      counters_.Count(Refusal::kUnregistered);
    }
  }
  const auto [first, last] = by_peer_.equal_range(guest.peer);
  by_peer_.erase(std::find_if(first, last,
                              [&](const auto& entry) { return entry.second == guests_.begin(); }));
  guests_.pop_front();
}

}  // namespace gradsync::server
