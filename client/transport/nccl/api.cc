#include "client/transport/nccl/api.h"

#include <dlfcn.h>

#include "absl/strings/str_format.h"

namespace gradsync::internal {

absl::StatusOr<NcclApi> LoadNccl(const char* library) {
  void* handle = dlopen(library, RTLD_NOW | RTLD_NOLOAD);
  if (handle == nullptr) handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "cannot load NCCL (%s); import a CUDA build of PyTorch first, or put %s on LD_LIBRARY_PATH",
        dlerror(), library));
  }
  absl::Status status;
  const auto find = [&]<typename Function>(const char* name, Function*& entry) {
    entry = reinterpret_cast<Function*>(dlsym(handle, name));
    if (entry != nullptr) return;
    status.Update(absl::FailedPreconditionError(
        absl::StrFormat("%s has no %s; gradsync needs NCCL %s or newer", library, name,
                        NcclVersionText(kOldestNcclVersion))));
  };
  NcclApi api = {};
  find("ncclGetVersion", api.get_version);
  find("ncclGetUniqueId", api.get_unique_id);
  find("ncclGetErrorString", api.get_error_string);
  find("ncclGetLastError", api.get_last_error);
  find("ncclCommInitRankConfig", api.comm_init_rank_config);
  find("ncclCommGetAsyncError", api.comm_get_async_error);
  find("ncclCommAbort", api.comm_abort);
  find("ncclAllReduce", api.all_reduce);
  find("ncclBroadcast", api.broadcast);
  find("ncclAllGather", api.all_gather);
  if (!status.ok()) return status;
  return api;
}

std::string NcclVersionText(int version) {
  return absl::StrFormat("%d.%d.%d", version / 10000, version / 100 % 100, version % 100);
}

}  // namespace gradsync::internal
