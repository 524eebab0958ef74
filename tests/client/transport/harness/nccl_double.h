// A test double of NCCL, which moves data between forked processes on CudaDouble's streams.
#ifndef GRADSYNC_TESTS_CLIENT_TRANSPORT_HARNESS_NCCL_DOUBLE_H_
#define GRADSYNC_TESTS_CLIENT_TRANSPORT_HARNESS_NCCL_DOUBLE_H_

#include "client/transport/nccl/api.h"

namespace gradsync::internal {

// Models a non-blocking communicator. Every call returns ncclInProgress, and does its work on
// another thread. The first collective of each kind waits on that thread for the peers, as NCCL
// does while it connects them. A kernel whose peer is gone sets the asynchronous error and hangs. A
// kernel that is aborted exits with its data half done. Misuse ends the process.
class NcclDouble {
 public:
  // Allocates the memory that the members share, so construct an NcclDouble before forking them.
  NcclDouble();
  ~NcclDouble();

  NcclDouble(const NcclDouble&) = delete;
  NcclDouble& operator=(const NcclDouble&) = delete;

  static NcclApi Api();

  // Both apply only to the calling process.
  static void SetVersion(int version);
  static int aborted();  // How many communicators.
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_TESTS_CLIENT_TRANSPORT_HARNESS_NCCL_DOUBLE_H_
