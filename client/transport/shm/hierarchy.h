// Collectives across hosts: through shared memory to each host's first member, over Gloo between
// those, and back. So each host's link carries an array once, however many members it has.
#ifndef GRADSYNC_CLIENT_TRANSPORT_SHM_HIERARCHY_H_
#define GRADSYNC_CLIENT_TRANSPORT_SHM_HIERARCHY_H_

#include <cstddef>
#include <memory>
#include <vector>

#include "client/transport/gloo/worker.h"
#include "client/transport/shm/ring.h"

namespace gradsync::internal {

class Hierarchy {
 public:
  // `hosts` are as in Hosts, and `ring` is among those of `member`'s.
  Hierarchy(const std::vector<std::vector<int>>& hosts, int member, std::shared_ptr<Ring> ring);

  // A job that runs `transfer` on its flat array, for a worker among the hosts' first members.
  [[nodiscard]] GlooJob JobFor(const Transfer& transfer, std::shared_ptr<std::byte> flat) const;

 private:
  struct Place {
    int host;
    int seat;
  };

  std::vector<Place> places_;  // By member.
  int hosts_;
  int member_;
  std::shared_ptr<Ring> ring_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_SHM_HIERARCHY_H_
