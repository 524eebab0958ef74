// A transport among a group's members that ends when the job does. Each Reducer has its own.
#ifndef GRADSYNC_CLIENT_REDUCE_GROUP_TRANSPORT_H_
#define GRADSYNC_CLIENT_REDUCE_GROUP_TRANSPORT_H_

#include <memory>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/control/group_client.h"
#include "client/transport/transport.h"
#include "common/mutex.h"
#include "gradsync/tensor.h"

namespace gradsync::internal {

// Wraps a Transport in two ways. A stop of the job aborts the transport, which ends any wait in it.
// And an error of the transport's fails the job and is replaced by the coordinator's finding, which
// can name the rank that died. One thread at a time.
class GroupTransport {
 public:
  // An operation of the group: every member calls it. See TransportOptions for `process_group`.
  static absl::StatusOr<std::unique_ptr<GroupTransport>> Connect(
      GroupClient& group, Placement placement,
      std::shared_ptr<ProcessGroup> process_group = nullptr);

  ~GroupTransport();

  [[nodiscard]] Placement placement() const { return placement_; }
  [[nodiscard]] const Route& route() const { return route_; }
  [[nodiscard]] int member() const { return member_; }
  [[nodiscard]] int size() const { return size_; }
  ActivityTracker& activity() { return coordinator_->activity(); }

  // The transport's failure, if it has failed on a thread of its own. Any thread may call this.
  [[nodiscard]] absl::Status health() const;

  // These five have the contracts of the Transport methods that they call.
  [[nodiscard]] std::unique_ptr<Slot> NewSlot() { return transport_->NewSlot(); }
  absl::StatusOr<NonFiniteFlags> NewNonFiniteFlags(std::size_t count);
  absl::Status Start(Slot& slot, const Transfer& transfer, std::span<const Segment> sources,
                     double scale, std::span<const Stream> producers);
  absl::Status Finish(Slot& slot, std::span<const Segment> destinations, double scale,
                      Stream consumer);
  absl::Status Confirm() { return Explained(transport_->Confirm()); }

  // Starts and finishes one transfer, which runs after those already started.
  absl::Status Run(const Transfer& transfer, const TransferTensors& tensors, Stream stream);

  // Overwrites `tensors` with the root's. The caller has made sure that the members' sizes match.
  absl::Status Broadcast(std::span<const TensorView> tensors, int root, Stream stream);

  // Returns whether any member passes true. Only for a transport of host memory.
  absl::StatusOr<bool> AnyMember(bool own);

 private:
  GroupTransport(const GroupClient& group, Placement placement);

  absl::Status Explained(const absl::Status& status);

  const std::shared_ptr<CoordinatorClient> coordinator_;
  const Placement placement_;
  const int member_;
  const int size_;
  mutable Mutex mutex_;
  absl::Status health_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<Transport> transport_;
  Route route_;
  std::unique_ptr<Slot> spare_slot_;
};

// Makes the rank measure its phases on the GPU with this ordinal, which runs behind the host. Does
// nothing if a GPU is already in use for that, or if CUDA cannot be used.
void TimeOnGpu(CoordinatorClient& coordinator, int ordinal);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_GROUP_TRANSPORT_H_
