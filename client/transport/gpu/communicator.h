// A non-blocking NCCL communicator.
#ifndef GRADSYNC_CLIENT_TRANSPORT_GPU_COMMUNICATOR_H_
#define GRADSYNC_CLIENT_TRANSPORT_GPU_COMMUNICATOR_H_

#include <cstddef>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/transport/gpu/nccl_api.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

// One thread makes every call, with the device current. Join(), Launch() and Finalize() only begin
// their work: until Poll() gives true, nothing but Abort() may follow, and a launched kernel is not
// yet on its stream.
class Communicator {
 public:
  Communicator(const NcclApi& nccl, int member, int size)
      : nccl_(nccl), member_(member), size_(size) {}

  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  // This member's NCCL version and, from member 0, the unique id.
  absl::StatusOr<std::string> Introduce();

  // Takes every member's introduction.
  absl::Status Join(const std::vector<std::string>& introductions);

  // Runs `transfer` in place on its flat array.
  absl::Status Launch(const Transfer& transfer, std::byte* flat, Stream stream);

  // Whether the last call has done its work. Also gives the errors of running collectives.
  absl::StatusOr<bool> Poll();

  absl::Status Finalize();

  // Each frees the communicator, if there is one. Destroy() follows Finalize(). Abort() ends
  // running kernels, which leave invalid data; it can block.
  void Destroy();
  void Abort();

 private:
  absl::Status Check(NcclResult result, const char* what) const;

  const NcclApi nccl_;
  const int member_;
  const int size_;
  NcclConfig config_ = {.blocking = 0};
  NcclComm comm_ = nullptr;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_GPU_COMMUNICATOR_H_
