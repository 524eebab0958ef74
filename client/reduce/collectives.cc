#include "client/reduce/collectives.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/reduce/tensors.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

v1::Collective OfKind(v1::CollectiveKind kind) {
  v1::Collective collective;
  collective.set_kind(kind);
  return collective;
}

absl::StatusOr<v1::Matched> Ask(GroupClient& group, v1::Collective collective) {
  v1::Operation operation;
  *operation.mutable_collective() = std::move(collective);
  GRADSYNC_ASSIGN_OR_RETURN(const v1::Answer answer, group.Ask(std::move(operation)));
  return answer.matched();
}

std::string NameOf(Reduction reduction) {
  if (reduction == Reduction::kSum) return "sum";
  return reduction == Reduction::kMin ? "min" : "max";
}

}  // namespace

absl::StatusOr<v1::Matched> Collectives::Match(v1::Collective collective, const TensorView& tensor,
                                               Placement placement) {
  GRADSYNC_RETURN_IF_ERROR(Validate(tensor, "the tensor"));
  std::unique_ptr<GroupTransport>& transport = transports_[placement.backend];
  if (transport != nullptr && transport->placement() != placement) {
    return absl::InvalidArgumentError(absl::StrCat("this group's collectives are on GPU ",
                                                   transport->placement().device, ", not GPU ",
                                                   placement.device));
  }
  collective.set_dtype(static_cast<v1::DataType>(tensor.dtype));
  collective.mutable_shape()->mutable_sizes()->Add(tensor.shape.begin(), tensor.shape.end());
  collective.set_backend(static_cast<v1::Backend>(placement.backend));
  GRADSYNC_ASSIGN_OR_RETURN(v1::Matched matched, Ask(*group_, std::move(collective)));
  if (transport == nullptr) {
    GRADSYNC_ASSIGN_OR_RETURN(transport, GroupTransport::Connect(*group_, placement));
  }
  return matched;
}

ScopedWait Collectives::WaitAt(std::string_view description, Stream stream) {
  return {group_->coordinator()->activity(), group_->WaitFor(description), stream};
}

absl::Status Collectives::Barrier() {
  const ScopedWait wait = WaitAt("a barrier", nullptr);
  return Ask(*group_, OfKind(v1::COLLECTIVE_KIND_BARRIER)).status();
}

absl::Status Collectives::Broadcast(const TensorView& tensor, int root, Placement placement,
                                    Stream stream) {
  if (root < 0 || root >= group_->size()) {
    return absl::InvalidArgumentError(
        absl::StrCat("root ", root, " is not in a group of ", group_->size()));
  }
  const ScopedWait wait = WaitAt("a broadcast", stream);
  v1::Collective collective = OfKind(v1::COLLECTIVE_KIND_BROADCAST);
  collective.set_root(root);
  GRADSYNC_RETURN_IF_ERROR(Match(std::move(collective), tensor, placement).status());
  return transports_[placement.backend]->Broadcast({&tensor, 1}, root, stream);
}

absl::Status Collectives::AllReduce(const TensorView& tensor, Reduction reduction,
                                    Placement placement, Stream stream) {
  if (tensor.dtype == DType::kBool || tensor.dtype == DType::kInt16 ||
      (IsComplex(tensor.dtype) && reduction != Reduction::kSum)) {
    return absl::InvalidArgumentError(absl::StrCat("all-reduce cannot take the ", NameOf(reduction),
                                                   " of ", std::string(NameOf(tensor.dtype))));
  }
  const ScopedWait wait = WaitAt("an all-reduce", stream);
  v1::Collective collective = OfKind(v1::COLLECTIVE_KIND_ALL_REDUCE);
  collective.set_reduction(NameOf(reduction));
  GRADSYNC_RETURN_IF_ERROR(Match(std::move(collective), tensor, placement).status());
  GRADSYNC_ASSIGN_OR_RETURN(const Segment segment, ElementSegment(tensor));
  const Transfer transfer{.dtype = tensor.dtype, .count = segment.count, .reduction = reduction};
  return transports_[placement.backend]->Run(transfer, {{&segment, 1}, {&segment, 1}}, stream);
}

absl::Status Collectives::Gather(const TensorView& tensor, const Group::Allocator& allocate,
                                 Placement placement, Stream stream) {
  const ScopedWait wait = WaitAt("a gather", stream);
  GRADSYNC_ASSIGN_OR_RETURN(const v1::Matched matched,
                            Match(OfKind(v1::COLLECTIVE_KIND_GATHER), tensor, placement));
  std::vector<Segment> destinations;
  std::int64_t block = 0;  // Each member's tensor is padded to the longest.
  absl::Status allocation;
  for (int member = 0; member < group_->size(); ++member) {
    const std::span<const std::int64_t> shape = SizesOf(matched.shapes(member));
    const std::int64_t bytes = ElementCount(shape) * SizeOf(tensor.dtype);
    void* data = allocate(member, Dims(shape.begin(), shape.end()), bytes);
    if (data == nullptr && bytes > 0) {
      allocation = absl::ResourceExhaustedError(
          absl::StrCat("no memory for the ", bytes, " bytes gathered from member ", member));
    }
    destinations.push_back({.data = data, .count = bytes});
    block = std::max(block, Aligned(bytes, 1));
  }
  for (int member = 0; member < group_->size(); ++member) {
    destinations[member].offset = member * block;
  }
  // The other members wait for this transfer, so it runs even if an allocation has failed.
  GRADSYNC_ASSIGN_OR_RETURN(const Segment source, ByteSegment(tensor));
  GRADSYNC_RETURN_IF_ERROR(transports_[placement.backend]->Run(
      {.kind = Transfer::Kind::kAllGather, .count = block}, {{&source, 1}, destinations}, stream));
  return allocation;
}

}  // namespace gradsync::internal
