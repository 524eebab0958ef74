// A test double of NCCL, which moves data between forked processes on CudaDouble's streams.
#ifndef GRADSYNC_TESTS_CLIENT_TRANSPORT_NCCL_DOUBLE_H_
#define GRADSYNC_TESTS_CLIENT_TRANSPORT_NCCL_DOUBLE_H_

#include "client/transport/gpu/nccl_api.h"

namespace gradsync::internal {

// Every call gives ncclInProgress and does its work on another thread. The first collective of each
// kind waits there for the peers. A kernel whose peer is gone sets the asynchronous error and
// hangs, and one that is aborted exits with its data half done. Misuse ends the process.
class NcclDouble {
 public:
  struct Counts {
    int destroyed = 0;
    int aborted = 0;
  };

  // Makes the memory that the members share, so construct one before forking them.
  NcclDouble();
  ~NcclDouble();

  NcclDouble(const NcclDouble&) = delete;
  NcclDouble& operator=(const NcclDouble&) = delete;

  static NcclApi Api();

  // Of this process.
  static void SetVersion(int version);
  static Counts counts();
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_TESTS_CLIENT_TRANSPORT_NCCL_DOUBLE_H_
