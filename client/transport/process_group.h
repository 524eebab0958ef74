// A framework's process group and allocator, as a transport uses them. PyTorch's is implemented in
// client/python/native/process_group.cc.
#ifndef GRADSYNC_CLIENT_TRANSPORT_PROCESS_GROUP_H_
#define GRADSYNC_CLIENT_TRANSPORT_PROCESS_GROUP_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

// An object serves one device. Calls come from one thread at a time.
class ProcessGroup {
 public:
  // A collective that has been launched. It keeps its memory alive for as long as it needs that.
  class Work {
   public:
    virtual ~Work() = default;

    // Returns true if the host, or else work that is queued on CurrentStream() from now on, will
    // see the result. Returns false after it has blocked for about 50 ms, and is then called again.
    virtual absl::StatusOr<bool> Wait() = 0;
  };

  virtual ~ProcessGroup() = default;

  // The name that the script gave the backend, such as "nccl". Not empty.
  [[nodiscard]] virtual std::string backend() const = 0;

  // The framework's current stream on this thread. Only for a GPU.
  virtual absl::StatusOr<Stream> CurrentStream() = 0;

  // Returns `count` zeros. On a GPU they belong to CurrentStream(): work on that stream sees them,
  // and the framework may reuse the memory there as soon as it is given back.
  virtual absl::StatusOr<FlatMemory> Allocate(DType dtype, std::int64_t count) = 0;

  // Starts `transfer` in place on the front of `flat`, after the work that is now queued on
  // CurrentStream(). `flat` comes from Allocate(), or the framework has lent it to a slot.
  virtual absl::StatusOr<std::unique_ptr<Work>> Launch(const FlatMemory& flat,
                                                       const Transfer& transfer) = 0;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_PROCESS_GROUP_H_
