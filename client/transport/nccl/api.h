// The part of NCCL's binary interface that gradsync uses, loaded at run time. It is declared here
// so that building needs no nccl.h. Where that header is installed, abi_check.cc compares the two.
#ifndef GRADSYNC_CLIENT_TRANSPORT_NCCL_API_H_
#define GRADSYNC_CLIENT_TRANSPORT_NCCL_API_H_

#include <array>
#include <cstddef>
#include <limits>
#include <string>

#include "absl/status/statusor.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

// NOLINTBEGIN(performance-enum-size): the sizes are NCCL's.
enum class NcclResult : int {
  kSuccess = 0,
  kSystemError = 2,
  kRemoteError = 6,
  kInProgress = 7,
};
enum class NcclOperation : int { kSum = 0, kMax = 2, kMin = 3 };
enum class NcclType : int {
  kInt8 = 0,
  kUInt8 = 1,
  kInt32 = 2,
  kInt64 = 4,
  kFloat16 = 6,
  kFloat32 = 7,
  kFloat64 = 8,
  kBFloat16 = 9,
};
// NOLINTEND(performance-enum-size)

using NcclComm = struct OpaqueNcclComm*;

struct NcclUniqueId {
  std::array<char, 128> bytes;
};

// ncclConfig_t as of NCCL 2.17. Later versions read only `size` bytes, and use defaults for their
// newer fields.
struct NcclConfig {
  static constexpr int kUnset = std::numeric_limits<int>::min();

  std::size_t size = sizeof(NcclConfig);
  unsigned magic = 0xcafebeef;
  unsigned version = 21700;
  int blocking = kUnset;
  int cga_cluster_size = kUnset;
  int min_ctas = kUnset;
  int max_ctas = kUnset;
  const char* net_name = nullptr;
};

// NCCL 2.14 is the first version with non-blocking communicators.
inline constexpr int kOldestNcclVersion = 21400;

// Pointers to NCCL's functions. Tests fill this with a double.
struct NcclApi {
  NcclResult (*get_version)(int* version);
  NcclResult (*get_unique_id)(NcclUniqueId* id);
  const char* (*get_error_string)(NcclResult result);
  const char* (*get_last_error)(NcclComm comm);
  NcclResult (*comm_init_rank_config)(NcclComm* comm, int size, NcclUniqueId id, int rank,
                                      NcclConfig* config);
  NcclResult (*comm_get_async_error)(NcclComm comm, NcclResult* state);
  NcclResult (*comm_abort)(NcclComm comm);
  NcclResult (*all_reduce)(const void* from, void* to, std::size_t count, NcclType type,
                           NcclOperation operation, NcclComm comm, Stream stream);
  NcclResult (*broadcast)(const void* from, void* to, std::size_t count, NcclType type, int root,
                          NcclComm comm, Stream stream);
  NcclResult (*all_gather)(const void* from, void* to, std::size_t count, NcclType type,
                           NcclComm comm, Stream stream);
};

// Finds NCCL's functions in the copy of `library` that the process has already loaded, which is
// normally PyTorch's. If there is none, loads the library and never unloads it. Fails with
// FAILED_PRECONDITION if the library is missing or too old.
absl::StatusOr<NcclApi> LoadNccl(const char* library = "libnccl.so.2");

// Formats a version code of NCCL: 22809 becomes "2.28.9".
std::string NcclVersionText(int version);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_NCCL_API_H_
