// Tells when a GPU reaches points in its queued work, without making the host wait.
#ifndef GRADSYNC_CLIENT_TRANSPORT_TIMELINE_H_
#define GRADSYNC_CLIENT_TRANSPORT_TIMELINE_H_

#include <chrono>
#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

class CudaApi;

// Thread-safe. After any error of CUDA's it falls silent for good.
class DeviceTimeline {
 public:
  // Gets the GPU's time since the point before.
  using Reached = std::function<void(std::chrono::nanoseconds)>;

  // With the real CUDA unless `cuda` is given.
  static absl::StatusOr<std::unique_ptr<DeviceTimeline>> Open(int ordinal, CudaApi* cuda = nullptr);

  // Drops the points that have not been reached.
  virtual ~DeviceTimeline() = default;

  // Marks the end of the work now queued on `stream`. The points are reported in order, a few
  // milliseconds late, on a thread of the timeline's. One inside a graph capture is dropped.
  virtual void Mark(Stream stream, Reached reached) = 0;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_TIMELINE_H_
