#ifndef GRADSYNC_CLIENT_REDUCE_GROUP_TRANSPORT_H_
#define GRADSYNC_CLIENT_REDUCE_GROUP_TRANSPORT_H_

#include <memory>
#include <mutex>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/control/group_client.h"
#include "client/transport/transport.h"
#include "gradsync/tensor.h"

namespace gradsync::internal {

// A transport that shares its job's fate: a stop aborts it, and its own errors are traded for the
// coordinator's finding. One thread at a time.
class GroupTransport {
 public:
  // An operation of the group: every member calls it.
  static absl::StatusOr<std::unique_ptr<GroupTransport>> Connect(GroupClient& group,
                                                                 Placement placement);

  ~GroupTransport();

  [[nodiscard]] Placement placement() const { return placement_; }
  [[nodiscard]] const Route& route() const { return route_; }
  ActivityTracker& progress() { return link_->progress(); }

  // The transport's failure, if it had one in the background.
  [[nodiscard]] absl::Status health() const;

  // As in Transport.
  [[nodiscard]] std::unique_ptr<Slot> NewSlot() { return transport_->NewSlot(); }
  absl::StatusOr<NonFiniteFlags> NewAlarms(std::size_t count);
  absl::Status Start(Slot& slot, const Transfer& transfer, std::span<const Segment> sources,
                     double scale, std::span<const Stream> producers);
  absl::Status Finish(Slot& slot, std::span<const Segment> destinations, double scale,
                      Stream consumer);

  // One whole transfer, after those already started.
  absl::Status Run(const Transfer& transfer, const Ends& ends, Stream stream);

  // Overwrites `tensors` with the root's. The caller has made sure that the members' sizes match.
  absl::Status Broadcast(std::span<const TensorView> tensors, int root, Stream stream);

  // For a transport of host memory: whether any member gives true.
  absl::StatusOr<bool> AnyOnHost(bool own);

 private:
  GroupTransport(std::shared_ptr<CoordinatorClient> link, Placement placement, int member);

  absl::Status Explained(const absl::Status& status);

  const std::shared_ptr<CoordinatorClient> link_;
  const Placement placement_;
  const int member_;
  mutable std::mutex mutex_;
  absl::Status health_;  // Guarded by `mutex_`.
  std::unique_ptr<Transport> transport_;
  Route route_;
  std::unique_ptr<Slot> spare_slot_;
};

// Has the link take its times from a GPU, unless it does already. Without a usable CUDA, the host's
// stay in use.
void TimeOnGpu(CoordinatorClient& link, int ordinal);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_GROUP_TRANSPORT_H_
