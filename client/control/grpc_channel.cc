// Implements Channel and DialCoordinator() with gRPC. No other file of the client includes gRPC.
#include <grpcpp/client_context.h>

#include <memory>
#include <string>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "client/base/fork_guard.h"
#include "client/control/channel.h"
#include "common/grpc_client.h"
#include "common/grpc_log.h"
#include "common/mutex.h"
#include "common/secrets.h"
#include "common/status_macros.h"
#include "gradsync/v1/worker.grpc.pb.h"

namespace gradsync::internal {
namespace {

constexpr int kMaxPort = 65535;

class GrpcChannel final : public Channel {
 public:
  GrpcChannel(const std::shared_ptr<grpc::Channel>& channel, int port, const std::string& token)
      : stub_(v1::WorkerService::NewStub(channel)),
        fork_guard_([port](const sockaddr_storage& /*local*/, const sockaddr_storage& peer) {
          return PortOf(peer) == port;
        }) {
    AttachToken(token, context_);
    stream_ = stub_->Attach(&context_);
  }

  bool Write(const v1::AttachRequest& request, bool more) override {
    const MutexLock lock(write_mutex_);
    grpc::WriteOptions options;
    if (more) options.set_buffer_hint();
    return !finished_ && stream_->Write(request, options);
  }

  bool Read(v1::AttachResponse& response) override { return stream_->Read(&response); }

  absl::Status Finish() override {
    const MutexLock lock(write_mutex_);
    finished_ = true;
    const grpc::Status status = stream_->Finish();
    return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
  }

  void Cancel() override { context_.TryCancel(); }

 private:
  std::unique_ptr<v1::WorkerService::Stub> stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::AttachRequest, v1::AttachResponse>> stream_;
  ForkGuard fork_guard_;
  Mutex write_mutex_;  // gRPC allows no write during or after Finish().
  bool finished_ ABSL_GUARDED_BY(write_mutex_) = false;
};

// Returns the reason why `channel` does not connect. gRPC reveals that only by failing a call, so
// this makes one.
std::string WhyUnreachable(const std::shared_ptr<grpc::Channel>& channel) {
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::milliseconds(200));
  const grpc::Status status = v1::WorkerService::NewStub(channel)->Attach(&context)->Finish();
  return status.error_code() == grpc::StatusCode::UNAVAILABLE ? status.error_message()
                                                              : "no answer";
}

}  // namespace

absl::StatusOr<std::unique_ptr<Channel>> DialCoordinator(const WorkerOptions& options,
                                                         std::chrono::milliseconds timeout) {
  const std::string& address = options.coordinator;
  const std::size_t colon = address.rfind(':');
  int port = 0;
  if (colon == std::string::npos || colon == 0 || address.find('/') != std::string::npos ||
      !absl::SimpleAtoi(address.substr(colon + 1), &port) || port < 1 || port > kMaxPort) {
    return absl::InvalidArgumentError(
        absl::StrCat("the coordinator's address must be HOST:PORT, not \"", address, "\""));
  }
  if (!options.token.empty())
    GRADSYNC_RETURN_IF_ERROR(CheckToken("the worker token", options.token));
  const TlsFiles tls{options.tls_ca, options.tls_cert, options.tls_key};

  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  GRADSYNC_ASSIGN_OR_RETURN(const auto channel, NewChannel(address, tls, arguments));
  if (!channel->WaitForConnected(std::chrono::system_clock::now() + timeout)) {
    const std::string why = WhyUnreachable(channel);
    return absl::UnavailableError(absl::StrCat(
        "cannot reach the coordinator at ", address, " within ",
        absl::FormatDuration(absl::FromChrono(timeout)), " (", why,
        "). Check that gradsyncd runs there, and listens beyond loopback if it is on another host.",
        TlsAdvice(tls, why)));
  }
  return std::make_unique<GrpcChannel>(channel, port, options.token);
}

void SilenceChannels() { SilenceGrpcLog(); }

}  // namespace gradsync::internal
