// One worker stream, without gRPC's headers.
#ifndef GRADSYNC_CLIENT_CONTROL_CHANNEL_H_
#define GRADSYNC_CLIENT_CONTROL_CHANNEL_H_

#include <chrono>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gradsync/v1/worker.pb.h"
#include "gradsync/worker.h"

namespace gradsync::internal {

// One thread writes and another reads; any may cancel.
class Channel {
 public:
  virtual ~Channel() = default;

  // False once the stream has ended. `more` allows a delay, because another write follows at once.
  virtual bool Write(const v1::AttachRequest& request, bool more) = 0;

  // Blocks. False once the stream has ended.
  virtual bool Read(v1::AttachResponse& response) = 0;

  // Why the stream ended. Called once, by the reader, after Read() returned false.
  virtual absl::Status Finish() = 0;

  // Ends the stream, waking the reader and the writer.
  virtual void Cancel() = 0;
};

// Fails with UNAVAILABLE if no gRPC server answers at `options.coordinator` in time.
absl::StatusOr<std::unique_ptr<Channel>> DialCoordinator(const WorkerOptions& options,
                                                         std::chrono::milliseconds timeout);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_CONTROL_CHANNEL_H_
