// Bounds the connections that have not shown a token, in number and in time.
#ifndef GRADSYNC_SERVER_SERVICE_PENDING_CONNECTIONS_H_
#define GRADSYNC_SERVER_SERVICE_PENDING_CONNECTIONS_H_

#include <sys/types.h>

#include <cstddef>
#include <list>
#include <mutex>
#include <string>
#include <unordered_map>

#include "server/core/base/clock_types.h"
#include "server/service/counters.h"

namespace gradsync::server {

// A real client shows its token at once, so it is the oldest connection that gives way.
// Thread-safe.
class PendingConnections {
 public:
  PendingConnections(std::size_t capacity, Counters& counters)
      : capacity_(capacity), counters_(counters) {}

  // `socket` stays its owner's, who may close it at any time.
  void Enter(int socket, Time now);
  // `peer` is as PeerOf() gives it.
  void Register(const std::string& peer);
  // Hangs up on those that have waited for kHelloDeadline.
  void Expire(Time now);

 private:
  struct Guest {
    std::string peer;
    int socket;
    ino_t inode;  // Tells whether `socket` is still this connection.
    Time since;
  };

  void EvictOldest();

  const std::size_t capacity_;
  Counters& counters_;
  std::mutex mutex_;         // Guards all below.
  std::list<Guest> guests_;  // Oldest first.
  std::unordered_multimap<std::string, std::list<Guest>::iterator> by_peer_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_SERVICE_PENDING_CONNECTIONS_H_
