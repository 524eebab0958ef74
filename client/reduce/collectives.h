// The collectives of the C++ API. PyTorch scripts use their own process groups for theirs.
#ifndef GRADSYNC_CLIENT_REDUCE_COLLECTIVES_H_
#define GRADSYNC_CLIENT_REDUCE_COLLECTIVES_H_

#include <map>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/control/group_client.h"
#include "client/reduce/group_transport.h"
#include "gradsync/worker.h"

namespace gradsync::internal {

// Implements the methods of the same names in `Group` (gradsync/worker.h), which has their
// contracts. A backend's transport is connected when it is first used.
class Collectives {
 public:
  explicit Collectives(std::shared_ptr<GroupClient> group) : group_(std::move(group)) {}

  absl::Status Barrier();
  absl::Status Broadcast(const TensorView& tensor, int root, Placement placement, Stream stream);
  absl::Status AllReduce(const TensorView& tensor, Reduction reduction, Placement placement,
                         Stream stream);
  absl::Status Gather(const TensorView& tensor, const Group::Allocator& allocate,
                      Placement placement, Stream stream);

 private:
  ScopedWait WaitAt(std::string_view description, Stream stream);
  // Validates `tensor`, and waits until the vote has matched the members' calls. Then
  // connects the transport, if this is its first use.
  absl::StatusOr<v1::Matched> Match(v1::Collective collective, const TensorView& tensor,
                                    Placement placement);

  const std::shared_ptr<GroupClient> group_;
  std::map<Backend, std::unique_ptr<GroupTransport>> transports_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_COLLECTIVES_H_
