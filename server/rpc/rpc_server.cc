#include "server/rpc/rpc_server.h"

#include <google/protobuf/stubs/common.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>

#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <thread>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "common/grpc_log.h"
#include "common/protocol.h"
#include "common/status_macros.h"
#include "server/rpc/admin_service.h"
#include "server/rpc/authenticator.h"
#include "server/rpc/worker_service.h"

namespace gradsync::server {
namespace {

constexpr std::chrono::milliseconds kShutdownGrace{200};
// Keepalive pings free the connections of hosts that have vanished. The interval is long so that
// the core reports a silent rank before gRPC drops its connection.
constexpr int kKeepaliveMs = 120'000;
constexpr int kMaxStreamsPerConnection = 128;
constexpr int kMaxAdminThreads = 64;
// Without this limit, one large message, such as a model's registration, leaves its connection with
// a read buffer of 64 KiB.
constexpr int kReadBufferBytes = 4096;

std::shared_ptr<grpc::ServerCredentials> ServerCredentials(const TlsPems& pems) {
  if (pems.certificate.empty()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      pems.authority.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                             : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = pems.authority;
  options.pem_key_cert_pairs.push_back({pems.key, pems.certificate});
  return grpc::SslServerCredentials(options);
}

void Configure(grpc::ServerBuilder& builder) {
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveMs);
  // The pings with which gRPC estimates bandwidth would add two packets to most of our small
  // messages.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_TCP_MAX_READ_CHUNK_SIZE, kReadBufferBytes);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxStreamsPerConnection);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS,
                             static_cast<int>(kHelloDeadline / std::chrono::milliseconds(1)));
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  builder.SetMaxSendMessageSize(kMaxMessageBytes);
  // Refuse compression, because the limit on a message's size would not bound what a compressed
  // message inflates to.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMaxAdminThreads));
}

// Accepts connections itself and then hands them to gRPC, so that PendingConnections can track
// them. gRPC has no limit on connections that never make a call.
class GrpcServer final : public RpcServer {
 public:
  GrpcServer(Listener listener, const Services& services)
      : listener_(std::move(listener)),
        dispatcher_(services.dispatcher),
        authenticator_{services.tokens, services.pending_connections, services.counters},
        workers_(services.dispatcher, authenticator_),
        admin_(services.admin, authenticator_) {}

  ~GrpcServer() override {
    if (server_ == nullptr) return;
    accepting_.request_stop();
    for (const Descriptor& socket : listener_.sockets) shutdown(socket.get(), SHUT_RDWR);
    accepting_.join();
    server_->GetHealthCheckService()->Shutdown();
    dispatcher_.ShutDown();
    server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
  }

  absl::Status Serve(const TlsPems& pems) {
    grpc::ServerBuilder builder;
    Configure(builder);
    acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
        ServerCredentials(pems));
    builder.RegisterService(&workers_);
    builder.RegisterService(&admin_);
    server_ = builder.BuildAndStart();
    if (server_ == nullptr)
      return absl::InvalidArgumentError("gRPC does not take the TLS certificate or key");
    for (const char* service :
         {v1::WorkerService::service_full_name(), v1::AdminService::service_full_name()}) {
      server_->GetHealthCheckService()->SetServingStatus(service, true);
    }
    accepting_ = std::jthread([this](const std::stop_token& stop) { AcceptLoop(stop); });
    return absl::OkStatus();
  }

  void Tick() override { workers_.Tick(); }

 private:
  void AcceptLoop(const std::stop_token& stop) {
    std::vector<pollfd> sockets;
    sockets.reserve(listener_.sockets.size());
    for (const Descriptor& socket : listener_.sockets) sockets.push_back({socket.get(), POLLIN});
    while (!stop.stop_requested()) {
      poll(sockets.data(), sockets.size(), -1);
      for (const pollfd& socket : sockets) {
        if (socket.revents != 0) Accept(socket.fd);
      }
    }
  }

  void Accept(int listening) {
    const int connection = accept4(listening, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (connection < 0) {
      if (errno != EMFILE && errno != ENFILE) return;
      if (!std::exchange(out_of_descriptors_, true))
        spdlog::error("out of file descriptors; raise `ulimit -n`");
      std::this_thread::sleep_for(kTickInterval);
      return;
    }
    out_of_descriptors_ = false;
    const int yes = 1;
    setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
    authenticator_.pending_connections.Add(connection, std::chrono::steady_clock::now());
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters parameters;
    parameters.listener_fd = listening;
    parameters.fd = connection;
    acceptor_->HandleNewConnection(&parameters);
  }

  const Listener listener_;
  Dispatcher& dispatcher_;
  const Authenticator authenticator_;
  WorkerService workers_;
  AdminService admin_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor_;
  bool out_of_descriptors_ = false;
  std::jthread accepting_;
};

}  // namespace

void RpcServer::PrepareProcess() {
  // gRPC's tcp_read_chunks experiment is on by default, and makes gRPC ignore kReadBufferBytes.
  setenv("GRPC_EXPERIMENTS", "-tcp_read_chunks", /*replace=*/0);
  // Debian's Abseil has deadlock detection on even in release builds, which doubles the time that
  // ranks take to connect.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  SilenceGrpcLog();
#if GOOGLE_PROTOBUF_VERSION < 4022000  // Later versions log through Abseil.
  google::protobuf::SetLogHandler(nullptr);
#endif
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
}

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(Listener listener,
                                                            const Services& services) {
  GRADSYNC_ASSIGN_OR_RETURN(const TlsPems pems, ReadTlsFiles(services.tls));
  auto server = std::make_unique<GrpcServer>(std::move(listener), services);
  GRADSYNC_RETURN_IF_ERROR(server->Serve(pems));
  return server;
}

}  // namespace gradsync::server
