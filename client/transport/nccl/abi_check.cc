// Fails to compile if the declarations in nccl/api.h disagree with the installed nccl.h.
#include <nccl.h>

#include <cstddef>
#include <type_traits>

#include "client/transport/nccl/api.h"

namespace gradsync::internal {
namespace {

template <typename Ours, typename Theirs>
constexpr bool Equal(Ours ours, Theirs theirs) {
  return sizeof(Ours) == sizeof(Theirs) && static_cast<int>(ours) == static_cast<int>(theirs);
}

static_assert(Equal(NcclResult::kSuccess, ncclSuccess));
static_assert(Equal(NcclResult::kSystemError, ncclSystemError));
static_assert(Equal(NcclResult::kRemoteError, ncclRemoteError));
static_assert(Equal(NcclResult::kInProgress, ncclInProgress));
static_assert(Equal(NcclOperation::kSum, ncclSum));
static_assert(Equal(NcclOperation::kMax, ncclMax));
static_assert(Equal(NcclOperation::kMin, ncclMin));
static_assert(Equal(NcclType::kInt8, ncclInt8));
static_assert(Equal(NcclType::kUInt8, ncclUint8));
static_assert(Equal(NcclType::kInt32, ncclInt32));
static_assert(Equal(NcclType::kInt64, ncclInt64));
static_assert(Equal(NcclType::kFloat16, ncclFloat16));
static_assert(Equal(NcclType::kFloat32, ncclFloat32));
static_assert(Equal(NcclType::kFloat64, ncclFloat64));
static_assert(Equal(NcclType::kBFloat16, ncclBfloat16));
static_assert(sizeof(NcclUniqueId) == sizeof(ncclUniqueId));

constexpr ncclConfig_t kTheirConfig = NCCL_CONFIG_INITIALIZER;
static_assert(NcclConfig{}.magic == kTheirConfig.magic);
static_assert(NcclConfig{}.version == NCCL_VERSION(2, 17, 0));
static_assert(NcclConfig::kUnset == kTheirConfig.blocking);
static_assert(offsetof(NcclConfig, size) == offsetof(ncclConfig_t, size));
static_assert(offsetof(NcclConfig, magic) == offsetof(ncclConfig_t, magic));
static_assert(offsetof(NcclConfig, version) == offsetof(ncclConfig_t, version));
static_assert(offsetof(NcclConfig, blocking) == offsetof(ncclConfig_t, blocking));
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 17, 0)
static_assert(offsetof(NcclConfig, net_name) == offsetof(ncclConfig_t, netName));
#endif

// Ours<T> replaces each of NCCL's types within `T` by the type that nccl/api.h declares for it.
template <typename T>
struct Ours : std::type_identity<T> {};
template <typename T>
using OursT = typename Ours<T>::type;
template <typename T>
struct Ours<T*> : std::type_identity<OursT<T>*> {};
template <typename Result, typename... Parameters>
struct Ours<Result(Parameters...)> : std::type_identity<OursT<Result>(OursT<Parameters>...)> {};
template <>
struct Ours<ncclResult_t> : std::type_identity<NcclResult> {};
template <>
struct Ours<ncclRedOp_t> : std::type_identity<NcclOperation> {};
template <>
struct Ours<ncclDataType_t> : std::type_identity<NcclType> {};
template <>
struct Ours<ncclComm_t> : std::type_identity<NcclComm> {};
template <>
struct Ours<ncclUniqueId> : std::type_identity<NcclUniqueId> {};
template <>
struct Ours<ncclConfig_t> : std::type_identity<NcclConfig> {};
template <>
struct Ours<cudaStream_t> : std::type_identity<Stream> {};

#define GRADSYNC_CHECK_SIGNATURE(entry, function) \
  static_assert(std::is_same_v<decltype(NcclApi::entry), OursT<decltype(&(function))>>)

GRADSYNC_CHECK_SIGNATURE(get_version, ncclGetVersion);
GRADSYNC_CHECK_SIGNATURE(get_unique_id, ncclGetUniqueId);
GRADSYNC_CHECK_SIGNATURE(get_error_string, ncclGetErrorString);
GRADSYNC_CHECK_SIGNATURE(get_last_error, ncclGetLastError);
GRADSYNC_CHECK_SIGNATURE(comm_init_rank_config, ncclCommInitRankConfig);
GRADSYNC_CHECK_SIGNATURE(comm_get_async_error, ncclCommGetAsyncError);
GRADSYNC_CHECK_SIGNATURE(comm_abort, ncclCommAbort);
GRADSYNC_CHECK_SIGNATURE(all_reduce, ncclAllReduce);
GRADSYNC_CHECK_SIGNATURE(broadcast, ncclBroadcast);
GRADSYNC_CHECK_SIGNATURE(all_gather, ncclAllGather);

}  // namespace
}  // namespace gradsync::internal
