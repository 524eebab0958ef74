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

// A group's own collectives, as `Group` describes them. Each backend is connected on first use.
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
  // Checks the arguments, waits for the other members, and connects if need be.
  absl::StatusOr<v1::Matched> Match(v1::Collective collective, const TensorView& tensor,
                                    Placement placement);

  const std::shared_ptr<GroupClient> group_;
  std::map<Backend, std::unique_ptr<GroupTransport>> wires_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_COLLECTIVES_H_
