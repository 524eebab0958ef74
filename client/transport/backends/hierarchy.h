// Runs a collective across hosts in three stages. The data goes through shared memory to each
// host's first member, then over Gloo between those members, and then back through shared memory.
// So the network carries one array for each host, however many members the host has.
#ifndef GRADSYNC_CLIENT_TRANSPORT_BACKENDS_HIERARCHY_H_
#define GRADSYNC_CLIENT_TRANSPORT_BACKENDS_HIERARCHY_H_

#include <cstddef>
#include <memory>
#include <vector>

#include "client/transport/gloo/worker_thread.h"
#include "client/transport/shm/ring.h"

namespace gradsync::internal {

class Hierarchy {
 public:
  // `hosts` lists the members of each host, as Hosts::members does. `ring` connects `member` to the
  // other members of its host.
  Hierarchy(const std::vector<std::vector<int>>& hosts, int member, std::shared_ptr<Ring> ring);

  // Returns a task that runs `transfer` in place on the flat array `flat`. Every member submits the
  // task to its GlooWorkerThread, which must have been connected among the hosts' first members.
  [[nodiscard]] GlooTask TaskFor(const Transfer& transfer, std::shared_ptr<std::byte> flat) const;

 private:
  struct Location {
    int host;
    int local_index;
  };

  std::vector<Location> locations_;  // Indexed by member.
  int host_count_;
  int member_;
  std::shared_ptr<Ring> ring_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_BACKENDS_HIERARCHY_H_
