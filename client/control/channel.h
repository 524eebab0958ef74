// An interface to one `Attach` stream of worker.proto. It keeps gRPC out of CoordinatorClient, so
// that tests can connect a client to a coordinator in memory. grpc_channel.cc has the real
// implementation.
#ifndef GRADSYNC_CLIENT_CONTROL_CHANNEL_H_
#define GRADSYNC_CLIENT_CONTROL_CHANNEL_H_

#include <chrono>
#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "gradsync/v1/worker.pb.h"
#include "gradsync/worker.h"

namespace gradsync::internal {

// One thread writes and another reads. Any thread may call Cancel().
class Channel {
 public:
  virtual ~Channel() = default;

  // Sends `request`, or returns false if the stream has ended. `more` says that another write
  // follows at once, so the channel may delay this one and send both together.
  virtual bool Write(const v1::AttachRequest& request, bool more) = 0;

  // Blocks until a message arrives. Returns false once the stream has ended.
  virtual bool Read(v1::AttachResponse& response) = 0;

  // Returns the status with which the stream ended. The reader calls this once, after Read() has
  // returned false.
  virtual absl::Status Finish() = 0;

  // Ends the stream, waking the reader and the writer.
  virtual void Cancel() = 0;
};

using Dialler = std::function<absl::StatusOr<std::unique_ptr<Channel>>(
    const WorkerOptions& options, std::chrono::milliseconds timeout)>;

// Whether a Dialler's `error` means that nothing answers at the address. If it does not, something
// there has turned the connection down, as for a certificate. gRPC tells the two apart only in
// text.
inline bool IsUnreachable(const absl::Status& error) {
  const auto says = [&](const char* words) { return absl::StrContains(error.message(), words); };
  return absl::IsUnavailable(error) &&
         (says("Connection refused") || says("No route") || says("unreachable") ||
          says("timed out") || says("Timeout") || says("no answer") || says("cannot resolve"));
}

// Opens a stream to `options.coordinator` over gRPC. Fails with UNAVAILABLE if no gRPC server
// answers there within `timeout`, and with INVALID_ARGUMENT for a bad address, token or TLS file.
absl::StatusOr<std::unique_ptr<Channel>> DialCoordinator(const WorkerOptions& options,
                                                         std::chrono::milliseconds timeout);

// Calls SilenceGrpcLog(), for code that does not include gRPC.
void SilenceChannels();

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_CONTROL_CHANNEL_H_
