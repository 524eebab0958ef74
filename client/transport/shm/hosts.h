// Finds the members that are on the same host, and sets up the memory that they share. That memory
// is handed only to processes of the same user.
#ifndef GRADSYNC_CLIENT_TRANSPORT_SHM_HOSTS_H_
#define GRADSYNC_CLIENT_TRANSPORT_SHM_HOSTS_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/transport/shm/region.h"
#include "client/transport/support/monitor.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

// How a group's members are spread over hosts, and this member's shared memory.
struct Hosts {
  // The members of each host, ascending. Hosts are ordered by their first members. Without shared
  // memory, each member counts as a host of its own.
  std::vector<std::vector<int>> members;
  int own_host = 0;                // The index in `members` of this member's host.
  int local_index = 0;             // This member's index among the members of its host.
  std::unique_ptr<Region> region;  // Null without shared memory.
  std::string obstacle;            // See Route::obstacle.
};

// Finds out which members are on the same host, and gives each host `bytes_for(n)` bytes of shared
// memory, where n is the number of its members. If any member cannot get the memory, no member uses
// it, and Hosts::obstacle says why. The same goes for a group on several hosts in which any member
// lacks Gloo, which connects the hosts' memories. Every member must make this call. It fails only
// if `options.exchange` does.
absl::StatusOr<Hosts> ShareMemory(const TransportOptions& options, Monitor& monitor, bool has_gloo,
                                  const std::function<std::size_t(int)>& bytes_for);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_SHM_HOSTS_H_
