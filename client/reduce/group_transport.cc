#include "client/reduce/group_transport.h"

#include <string>
#include <utility>
#include <vector>

#include "client/reduce/tensors.h"
#include "client/transport/factory/connect_transport.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

// A model is broadcast in chunks of about this size, which bounds the staging memory. A larger
// tensor is not split.
constexpr std::int64_t kBroadcastChunkBytes = 32 << 20;
// Staging memory up to this size is kept for the next transfer.
constexpr std::int64_t kSpareSlotBytes = 4 << 20;

TransportOptions::Kind KindOf(Backend backend) {
  switch (backend) {
    case Backend::kNccl:
      return TransportOptions::Kind::kNccl;
    case Backend::kStaged:
      return TransportOptions::Kind::kStaged;
    case Backend::kCpu:
      break;
  }
  return TransportOptions::Kind::kCpu;
}

// Implements TransportOptions::exchange.
absl::StatusOr<std::vector<std::string>> ExchangeIn(GroupClient& group, std::string value) {
  GRADSYNC_ASSIGN_OR_RETURN(const v1::Exchanged exchanged, group.Exchange(std::move(value)));
  std::vector<std::string> values;
  if (exchanged.runs_size() == 1 && exchanged.runs(0).value().empty()) return values;
  for (const v1::Run& run : exchanged.runs())
    values.insert(values.end(), run.members(), run.value());
  return values;
}

}  // namespace

absl::StatusOr<std::unique_ptr<GroupTransport>> GroupTransport::Connect(
    GroupClient& group, Placement placement, std::shared_ptr<ProcessGroup> process_group) {
  std::unique_ptr<GroupTransport> connected(new GroupTransport(group, placement));
  GroupTransport& self = *connected;
  const ScopedWait wait(self.activity(), group.WaitFor("the set-up of a transport"), nullptr);
  auto transport = ConnectTransport({
      .kind = KindOf(placement.backend),
      .device = placement.device,
      .member = group.member(),
      .size = group.size(),
      .shared_memory = group.coordinator()->options().shared_memory,
      .process_group = std::move(process_group),
      // The client has every wait timed, and a stop aborts the transport. A timeout here could
      // not follow the script's later changes, and would count time in which the job was suspended.
      .timeout = std::chrono::milliseconds::max(),
      .exchange = [&group](std::string value) { return ExchangeIn(group, std::move(value)); },
      .poll = [&self] { return self.coordinator_->CheckInterrupt(); },
      .on_failure =
          [&self](const absl::Status& failure) {
            const MutexLock lock(self.mutex_);
            self.health_ = failure;
          },
  });
  GRADSYNC_RETURN_IF_ERROR(self.Explained(transport.status()));
  self.transport_ = *std::move(transport);
  self.route_ = self.transport_->route();
  self.coordinator_->Subscribe(
      &self, [&self](const absl::Status& cause) { self.transport_->Abort(cause); });
  return connected;
}

GroupTransport::GroupTransport(const GroupClient& group, Placement placement)
    : coordinator_(group.coordinator()),
      placement_(placement),
      member_(group.member()),
      size_(group.size()) {}

GroupTransport::~GroupTransport() { coordinator_->Unsubscribe(this); }

absl::Status GroupTransport::health() const {
  const MutexLock lock(mutex_);
  return health_;
}

absl::Status GroupTransport::Explained(const absl::Status& status) {
  return status.ok() ? status : coordinator_->ExplainFailure(status);
}

absl::StatusOr<NonFiniteFlags> GroupTransport::NewNonFiniteFlags(std::size_t count) {
  absl::StatusOr<NonFiniteFlags> flags = transport_->NewNonFiniteFlags(count);
  GRADSYNC_RETURN_IF_ERROR(Explained(flags.status()));
  return flags;
}

absl::Status GroupTransport::Start(Slot& slot, const Transfer& transfer,
                                   std::span<const Segment> sources, double scale,
                                   std::span<const Stream> producers) {
  return Explained(transport_->Start(slot, transfer, sources, scale, producers));
}

absl::Status GroupTransport::Finish(Slot& slot, std::span<const Segment> destinations, double scale,
                                    Stream consumer) {
  return Explained(transport_->Finish(slot, destinations, scale, consumer));
}

absl::Status GroupTransport::Run(const Transfer& transfer, const TransferTensors& tensors,
                                 Stream stream) {
  if (transfer.count == 0) return absl::OkStatus();
  std::unique_ptr<Slot> slot = spare_slot_ != nullptr ? std::move(spare_slot_) : NewSlot();
  GRADSYNC_RETURN_IF_ERROR(Explained(transport_->Run(*slot, transfer, tensors, stream)));
  if (transfer.count * SizeOf(transfer.dtype) <= kSpareSlotBytes) spare_slot_ = std::move(slot);
  return absl::OkStatus();
}

absl::Status GroupTransport::Broadcast(std::span<const TensorView> tensors, int root,
                                       Stream stream) {
  const std::span<const Segment> none;
  std::vector<Segment> chunk;
  std::int64_t bytes = 0;
  for (const TensorView& tensor : tensors) {
    GRADSYNC_ASSIGN_OR_RETURN(Segment segment, ByteSegment(tensor));
    segment.offset = Aligned(bytes, 1);
    bytes = segment.offset + segment.count;
    chunk.push_back(segment);
    if (bytes < kBroadcastChunkBytes && &tensor != &tensors.back()) continue;

    const Transfer transfer{.kind = Transfer::Kind::kBroadcast, .count = bytes, .root = root};
    GRADSYNC_RETURN_IF_ERROR(member_ == root ? Run(transfer, {chunk, none}, stream)
                                             : Run(transfer, {none, chunk}, stream));
    chunk.clear();
    bytes = 0;
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> GroupTransport::AnyMember(bool own) {
  std::int32_t flag = own ? 1 : 0;
  const Segment segment{.data = &flag, .count = 1};
  const Transfer transfer{.dtype = DType::kInt32, .count = 1, .reduction = Reduction::kMax};
  GRADSYNC_RETURN_IF_ERROR(Run(transfer, {{&segment, 1}, {&segment, 1}}, nullptr));
  return flag != 0;
}

void TimeOnGpu(CoordinatorClient& coordinator, int ordinal) {
  if (coordinator.activity().has_timeline()) return;
  auto timeline = DeviceTimeline::Open(ordinal);
  if (timeline.ok()) coordinator.activity().UseTimeline(*std::move(timeline));
}

}  // namespace gradsync::internal
