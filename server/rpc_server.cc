#include "server/rpc_server.h"

#include <grpc/support/log.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstring>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "common/protocol.h"
#include "common/status_macros.h"
#include "gradsync/v1/admin.grpc.pb.h"
#include "gradsync/v1/worker.grpc.pb.h"

namespace gradsync::server {
namespace {

// Bounds what a client that writes without reading can make us hold.
constexpr std::size_t kMaxUnsentMessages = 1U << 16U;
constexpr std::chrono::milliseconds kShutdownGrace{200};
// Frees the connections of vanished hosts. Longer than the core's patience with a silent rank.
constexpr int kKeepaliveMs = 120'000;

grpc::ByteBuffer BufferOf(Encoded message) {
  using Shared = std::shared_ptr<const std::string>;
  constexpr std::size_t kWorthSharing = 1024;
  if (message.shared != nullptr && message.shared->size() < kWorthSharing) {
    message.own += *std::exchange(message.shared, nullptr);
  }
  std::array slices = {grpc::Slice(message.own), grpc::Slice()};
  if (message.shared == nullptr) return {slices.data(), 1};
  auto* const kept = new Shared(std::move(message.shared));
  slices[1] = grpc::Slice(
      const_cast<char*>((*kept)->data()), (*kept)->size(),
      [](void* owner) { delete static_cast<Shared*>(owner); }, kept);
  return {slices.data(), slices.size()};
}

// Reads bytes, not messages: gRPC would report those that do not parse as a mere end of stream.
class WorkerStream final : public grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>,
                           public Outbox {
 public:
  // The stream owns itself until gRPC is done with it.
  static WorkerStream* Start(Dispatcher& dispatcher, grpc::CallbackServerContext& context) {
    const auto stream = std::make_shared<WorkerStream>(dispatcher, context);
    stream->self_ = stream;
    stream->id_ = dispatcher.Open(stream);
    stream->ReadUnlessClosing();
    return stream.get();
  }

  WorkerStream(Dispatcher& dispatcher, grpc::CallbackServerContext& context)
      : dispatcher_(dispatcher), context_(context) {}

  void Enqueue(Encoded message) override {
    const std::scoped_lock lock(mutex_);
    if (writable_) unsent_.push_back(std::move(message));
  }

  void EnqueueClose(absl::Status status) override {
    const std::scoped_lock lock(mutex_);
    closing_ =
        grpc::Status(static_cast<grpc::StatusCode>(status.code()), std::string(status.message()));
  }

  void Flush() override {
    std::unique_lock lock(mutex_);
    if (busy_) return;
    if (!unsent_.empty()) {
      busy_ = true;
      Encoded message = std::move(unsent_.front());
      unsent_.pop_front();
      lock.unlock();
      written_ = BufferOf(std::move(message));
      StartWrite(&written_);
    } else if (closing_) {
      busy_ = true;  // For good.
      const grpc::Status status = *closing_;
      lock.unlock();
      Finish(status);
    }
  }

 private:
  void ReadUnlessClosing() {
    std::unique_lock lock(mutex_);
    if (closing_) return;
    const bool flooded = unsent_.size() > kMaxUnsentMessages;
    lock.unlock();
    if (flooded) context_.TryCancel();  // The read then fails.
    StartRead(&read_);
  }

  void OnReadDone(bool ok) override {
    if (!ok) {
      dispatcher_.OnBroken(id_);
      return;
    }
    v1::AttachRequest message;
    if (grpc::SerializationTraits<v1::AttachRequest>::Deserialize(&read_, &message).ok()) {
      dispatcher_.OnMessage(id_, std::move(message));
    } else {
      dispatcher_.OnUnparsable(id_);
    }
    ReadUnlessClosing();
  }

  // A failed write is not reported: the reads fail too, but may first deliver a goodbye.
  void OnWriteDone(bool ok) override {
    {
      const std::scoped_lock lock(mutex_);
      busy_ = false;
      writable_ &= ok;
      if (!ok) unsent_.clear();
    }
    Flush();
  }

  void OnDone() override { const std::shared_ptr<WorkerStream> last = std::move(self_); }

  Dispatcher& dispatcher_;
  grpc::CallbackServerContext& context_;
  std::shared_ptr<WorkerStream> self_;
  StreamId id_ = 0;
  grpc::ByteBuffer read_;
  grpc::ByteBuffer written_;  // Belongs to whoever set `busy_`.

  std::mutex mutex_;  // Guards all below.
  std::list<Encoded> unsent_;
  std::optional<grpc::Status> closing_;
  bool busy_ = false;  // A write is in flight, or the stream has been finished.
  bool writable_ = true;
};

class WorkerService final
    : public v1::WorkerService::WithRawCallbackMethod_Attach<v1::WorkerService::Service> {
 public:
  explicit WorkerService(Dispatcher& dispatcher) : dispatcher_(dispatcher) {}

  using WithRawCallbackMethod_Attach::Attach;
  grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>* Attach(
      grpc::CallbackServerContext* context) override {
    return WorkerStream::Start(dispatcher_, *context);
  }

 private:
  Dispatcher& dispatcher_;
};

class AdminService final : public v1::AdminService::CallbackService {
 public:
  AdminService(Dispatcher& dispatcher, std::string host)
      : dispatcher_(dispatcher), host_(std::move(host)) {}

  void set_port(int port) { port_ = port; }

  using v1::AdminService::CallbackService::GetStatus;
  grpc::ServerUnaryReactor* GetStatus(grpc::CallbackServerContext* context,
                                      const v1::GetStatusRequest* request,
                                      v1::GetStatusResponse* response) override {
    *response = dispatcher_.Status(request->job());
    response->set_address(absl::StrCat(host_, ":", port_.load()));
    response->set_pid(getpid());
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(grpc::Status::OK);
    return reactor;
  }

 private:
  Dispatcher& dispatcher_;
  const std::string host_;
  std::atomic<int> port_ = 0;
};

// gRPC tells why it could not listen only in its log, whose handler takes no context.
std::atomic<const char*> listen_error = "it is not an address that this host can listen on";

void NoteListenError(gpr_log_func_args* entry) {
  if (std::strstr(entry->message, "Address already in use") != nullptr) {
    listen_error = "the port is already in use";
  } else if (std::strstr(entry->message, "Permission denied") != nullptr) {
    listen_error = "permission denied";
  }
}

class GrpcServer final : public RpcServer {
 public:
  GrpcServer(const Address& address, Dispatcher& dispatcher)
      : address_(address),
        dispatcher_(dispatcher),
        workers_(dispatcher),
        admin_(dispatcher, address.host) {}

  ~GrpcServer() override {
    if (server_ == nullptr) return;
    server_->GetHealthCheckService()->Shutdown();
    dispatcher_.ShutDown();
    server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
  }

  absl::Status Listen() {
    int port = 0;
    grpc::ServerBuilder builder;
    builder.AddListeningPort(address_.ToString(), grpc::InsecureServerCredentials(), &port);
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveMs);
    // Its pings would add two packets to most of these small messages.
    builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
    builder.SetMaxSendMessageSize(kMaxMessageBytes);
    builder.RegisterService(&workers_);
    builder.RegisterService(&admin_);
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) {
      return absl::UnavailableError(
          absl::StrCat("cannot listen on ", address_.ToString(), ": ", listen_error.load()));
    }
    address_.port = port;
    admin_.set_port(port);
    for (const char* service :
         {v1::WorkerService::service_full_name(), v1::AdminService::service_full_name()}) {
      server_->GetHealthCheckService()->SetServingStatus(service, true);
    }
    return absl::OkStatus();
  }

  const Address& address() const override { return address_; }

 private:
  Address address_;
  Dispatcher& dispatcher_;
  WorkerService workers_;
  AdminService admin_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(const Address& address,
                                                            Dispatcher& dispatcher) {
  // Debian's Abseil has it on even in release builds, where it doubles the time to connect.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  gpr_set_log_function(NoteListenError);
  google::protobuf::SetLogHandler(nullptr);
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  auto server = std::make_unique<GrpcServer>(address, dispatcher);
  GRADSYNC_RETURN_IF_ERROR(server->Listen());
  return server;
}

}  // namespace gradsync::server
