// Measures when a GPU reaches given points in its queued work, without making the host wait. The
// host runs ahead of the GPU, so the host's clock cannot time the phases of a step.
#ifndef GRADSYNC_CLIENT_TRANSPORT_DEVICE_TIMELINE_H_
#define GRADSYNC_CLIENT_TRANSPORT_DEVICE_TIMELINE_H_

#include <chrono>
#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

class CudaApi;

// Thread-safe. Timing must never stop training, so after any CUDA error a timeline silently stops
// reporting.
class DeviceTimeline {
 public:
  // Called when the GPU has reached a point. The argument is the GPU's time since the previous
  // point, and zero for the first point.
  using Reached = std::function<void(std::chrono::nanoseconds)>;

  // Opens a timeline on the GPU with the CUDA ordinal `ordinal`. Tests pass a double as `cuda`;
  // null means the real CUDA. Defined in gpu/event_timeline.cc.
  static absl::StatusOr<std::unique_ptr<DeviceTimeline>> Open(int ordinal, CudaApi* cuda = nullptr);

  // Points that the GPU has not yet reached are never reported.
  virtual ~DeviceTimeline() = default;

  // Records a point at the end of the work now queued on `stream`. The timeline's own thread calls
  // `reached` a few milliseconds after the GPU gets there, in the order in which the points were
  // recorded. A point is dropped if `stream` is being captured into a CUDA graph, or if thousands
  // of points are still outstanding.
  virtual void Record(Stream stream, Reached reached) = 0;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_DEVICE_TIMELINE_H_
