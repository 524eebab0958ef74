// Wraps a non-blocking NCCL communicator, and turns NCCL's errors into statuses.
#ifndef GRADSYNC_CLIENT_TRANSPORT_NCCL_COMMUNICATOR_H_
#define GRADSYNC_CLIENT_TRANSPORT_NCCL_COMMUNICATOR_H_

#include <cstddef>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/transport/nccl/api.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

// One thread makes every call, with the communicator's GPU as its current device.
//
// Init() and Launch() only begin their work. Until Poll() returns true, the only other
// call allowed is Abort(), and a launched kernel is not yet on its stream. The owner must end with
// Abort(), because the destructor frees nothing.
class Communicator {
 public:
  Communicator(const NcclApi& nccl, int member, int size)
      : nccl_(nccl), member_(member), size_(size) {}

  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  // Returns what this member must tell the others before Init(): its NCCL version and, on member 0,
  // the unique id of the new communicator.
  absl::StatusOr<std::string> Introduce();

  // Begins to create the communicator. `introductions` holds each member's result of Introduce().
  // Fails with FAILED_PRECONDITION if the members' transports or NCCL versions differ.
  absl::Status Init(const std::vector<std::string>& introductions);

  // Begins to queue `transfer` on `stream`. The collective works in place on the flat array `flat`.
  absl::Status Launch(const Transfer& transfer, std::byte* flat, Stream stream);

  // Returns whether the last Init() or Launch() has done its work. Also returns any
  // error of a collective that is still running.
  absl::StatusOr<bool> Poll();

  // Frees the communicator, if there is one. Ends running kernels, which leaves their results
  // invalid, and may block. There is no orderly way besides: any member may have to abort at any
  // time, and NCCL can hang if some members abort while others finalise.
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

#endif  // GRADSYNC_CLIENT_TRANSPORT_NCCL_COMMUNICATOR_H_
