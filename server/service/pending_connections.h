// Limits how many connections may be open without having authenticated, and for how long, so that
// idle or hostile clients cannot use up the daemon's file descriptors.
#ifndef GRADSYNC_SERVER_SERVICE_PENDING_CONNECTIONS_H_
#define GRADSYNC_SERVER_SERVICE_PENDING_CONNECTIONS_H_

#include <sys/types.h>

#include <cstddef>
#include <list>
#include <string>
#include <unordered_map>

#include "common/mutex.h"
#include "server/core/base/clock_types.h"
#include "server/service/counters.h"

namespace gradsync::server {

// Tracks each connection from when it is accepted until its first call with a valid token. Beyond
// `capacity`, the oldest connection is shut down, because a real client authenticates at once.
// Thread-safe.
class PendingConnections {
 public:
  PendingConnections(std::size_t capacity, Counters& counters)
      : capacity_(capacity), counters_(counters) {}

  // Starts tracking a newly accepted connection. The caller keeps ownership of `socket`, and may
  // close it at any time without telling this object.
  void Add(int socket, Time now);
  // Stops tracking the connection from `peer`, which has the form that PeerOf() returns.
  void MarkAuthenticated(const std::string& peer);
  // Shuts down the connections that have been pending for kHelloDeadline.
  void Expire(Time now);

 private:
  struct Connection {
    std::string peer;
    int socket;
    ino_t inode;  // Shows whether the number `socket` has since been reused for something else.
    Time since;
  };

  void EvictOldest() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::size_t capacity_;
  Counters& counters_;
  Mutex mutex_;
  std::list<Connection> connections_ ABSL_GUARDED_BY(mutex_);  // Oldest first.
  std::unordered_multimap<std::string, std::list<Connection>::iterator> by_peer_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_SERVICE_PENDING_CONNECTIONS_H_
