// Finds ranks that have no GPU of their own: the GPU does not exist, or another rank uses it.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_BAD_DEVICE_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_BAD_DEVICE_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "gradsync/v1/finding.pb.h"
#include "gradsync/v1/observation.pb.h"
#include "server/core/state/group.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// The stop for a rank that raised an error because its GPU does not exist. `problem` is the rank's
// own description of its devices.
v1::Finding MissingDevice(std::uint32_t rank, const std::string& problem, const Roster& roster);

// Remembers which GPU each member of a group uses. NCCL refuses two members on one GPU.
class DeviceClaims {
 public:
  // Returns a stop if another member of `group` has claimed the same GPU.
  std::optional<v1::Finding> Add(std::uint32_t rank, const Group& group,
                                 const v1::DeviceClaim& claim, const Roster& roster);

  void Forget(const Group& group) {
    std::erase_if(holders_, [&](const auto& entry) { return entry.first.first == &group; });
  }

 private:
  struct Holder {
    std::uint32_t rank;
    std::string description;
  };

  // The first rank to claim each GPU, by group and `DeviceClaim.gpu`.
  std::map<std::pair<const Group*, std::string>, Holder> holders_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_BAD_DEVICE_H_
