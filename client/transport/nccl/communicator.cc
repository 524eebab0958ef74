#include "client/transport/nccl/communicator.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "client/transport/support/flat_array.h"
#include "client/transport/support/scaling.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

// An introduction is the NCCL version, this separator, and then, from member 0 only, the unique id.
constexpr char kSeparator = ' ';

std::string VersionIn(const std::string& introduction) {
  return introduction.substr(0, introduction.find(kSeparator));
}

NcclType TypeOf(DType dtype) {
  switch (ScalarTypeOf(dtype)) {
    case DType::kFloat16:
      return NcclType::kFloat16;
    case DType::kBFloat16:
      return NcclType::kBFloat16;
    case DType::kFloat32:
      return NcclType::kFloat32;
    case DType::kFloat64:
      return NcclType::kFloat64;
    case DType::kInt8:
      return NcclType::kInt8;
    case DType::kInt32:
      return NcclType::kInt32;
    case DType::kInt64:
      return NcclType::kInt64;
    default:
      return NcclType::kUInt8;
  }
}

// An average is a sum of values that were scaled while packing. ncclAvg is not used, because it
// would round the factor to the data type, and rule out NCCL's NVLS algorithm.
NcclOperation OperationOf(Reduction reduction) {
  if (reduction == Reduction::kMin) return NcclOperation::kMin;
  return reduction == Reduction::kMax ? NcclOperation::kMax : NcclOperation::kSum;
}

}  // namespace

absl::StatusOr<std::string> Communicator::Introduce() {
  int version = 0;
  GRADSYNC_RETURN_IF_ERROR(Check(nccl_.get_version(&version), "ncclGetVersion"));
  std::string introduction = NcclVersionText(version) + kSeparator;
  if (member_ == 0) {
    NcclUniqueId id = {};
    GRADSYNC_RETURN_IF_ERROR(Check(nccl_.get_unique_id(&id), "ncclGetUniqueId"));
    introduction.append(id.bytes.data(), id.bytes.size());
  }
  return introduction;
}

absl::Status Communicator::Init(const std::vector<std::string>& introductions) {
  const std::string version = VersionIn(introductions[0]);
  NcclUniqueId id = {};
  if (introductions[0].size() != version.size() + 1 + id.bytes.size()) {
    return absl::FailedPreconditionError("member 0 uses another transport than NCCL");
  }
  introductions[0].copy(id.bytes.data(), id.bytes.size(), version.size() + 1);
  for (int member = 1; member < size_; ++member) {
    if (!introductions[member].ends_with(kSeparator)) {
      return absl::FailedPreconditionError(
          absl::StrFormat("member %d uses another transport than NCCL", member));
    }
    if (VersionIn(introductions[member]) != version) {
      return absl::FailedPreconditionError(
          absl::StrFormat("member 0 has NCCL %s but member %d has %s; all need the same version",
                          version, member, VersionIn(introductions[member])));
    }
  }
  return Check(nccl_.comm_init_rank_config(&comm_, size_, id, member_, &config_),
               "ncclCommInitRankConfig");
}

absl::Status Communicator::Launch(const Transfer& transfer, std::byte* flat, Stream stream) {
  if (transfer.count == 0) return absl::OkStatus();
  const std::size_t count = transfer.count * ScalarsPerElement(transfer.dtype);
  const NcclType type = TypeOf(transfer.dtype);
  if (transfer.kind == Transfer::Kind::kBroadcast) {
    return Check(nccl_.broadcast(flat, flat, count, type, transfer.root, comm_, stream),
                 "ncclBroadcast");
  }
  if (transfer.kind == Transfer::Kind::kAllGather) {
    const std::byte* const own = flat + ContributionOffset(transfer, member_);
    return Check(nccl_.all_gather(own, flat, count, type, comm_, stream), "ncclAllGather");
  }
  return Check(
      nccl_.all_reduce(flat, flat, count, type, OperationOf(transfer.reduction), comm_, stream),
      "ncclAllReduce");
}

absl::StatusOr<bool> Communicator::Poll() {
  NcclResult state = NcclResult::kSuccess;
  GRADSYNC_RETURN_IF_ERROR(
      Check(nccl_.comm_get_async_error(comm_, &state), "ncclCommGetAsyncError"));
  GRADSYNC_RETURN_IF_ERROR(Check(state, "NCCL"));
  return state == NcclResult::kSuccess;
}

void Communicator::Abort() {
  if (comm_ != nullptr) nccl_.comm_abort(std::exchange(comm_, nullptr));
}

absl::Status Communicator::Check(NcclResult result, const char* what) const {
  if (result == NcclResult::kSuccess || result == NcclResult::kInProgress) return absl::OkStatus();
  const bool network = result == NcclResult::kRemoteError || result == NcclResult::kSystemError;
  const char* const detail = nccl_.get_last_error(comm_);
  return {network ? absl::StatusCode::kUnavailable : absl::StatusCode::kInternal,
          absl::StrFormat("%s failed: %s (%s)", what, nccl_.get_error_string(result),
                          detail != nullptr && *detail != 0 ? detail : "see NCCL_DEBUG=WARN")};
}

}  // namespace gradsync::internal
