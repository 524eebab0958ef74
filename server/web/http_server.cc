#include "server/web/http_server.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/bufferevent_ssl.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/keyvalq_struct.h>
#include <event2/thread.h>
#include <openssl/ssl.h>

#include <chrono>
#include <map>
#include <string>
#include <thread>
#include <utility>

#include "common/status_macros.h"

namespace gradsync::server {
namespace {

constexpr int kMaxHeaderBytes = 16 << 10;
constexpr int kIdleSeconds = 30;

template <typename Type>
using Owned = std::unique_ptr<Type, void (*)(Type*)>;

// Returns null if TLS is off.
absl::StatusOr<Owned<SSL_CTX>> TlsContext(const TlsFiles& files) {
  if (files.certificate.empty()) return Owned<SSL_CTX>(nullptr, SSL_CTX_free);
  Owned<SSL_CTX> context(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  SSL_CTX* const tls = context.get();
  if (tls == nullptr || SSL_CTX_use_certificate_chain_file(tls, files.certificate.c_str()) != 1 ||
      SSL_CTX_use_PrivateKey_file(tls, files.key.c_str(), SSL_FILETYPE_PEM) != 1 ||
      (!files.authority.empty() && SSL_CTX_load_verify_file(tls, files.authority.c_str()) != 1)) {
    return absl::InvalidArgumentError(
        "OpenSSL does not take the TLS certificate, key or authority");
  }
  SSL_CTX_set_min_proto_version(tls, TLS1_2_VERSION);
  if (!files.authority.empty()) {
    SSL_CTX_set_verify(tls, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
    // Without a session id context, OpenSSL cuts off a browser that resumes a session with a
    // verified client certificate.
    const unsigned char session_context = 1;
    SSL_CTX_set_session_id_context(tls, &session_context, 1);
  }
  return context;
}

std::string HeaderOf(evhttp_request* request, const char* name) {
  const char* value = evhttp_find_header(evhttp_request_get_input_headers(request), name);
  return value == nullptr ? "" : value;
}

std::map<std::string, std::string> QueryOf(const evhttp_uri* uri) {
  std::map<std::string, std::string> query;
  evkeyvalq pairs = {};
  const char* text = evhttp_uri_get_query(uri);
  if (text == nullptr || evhttp_parse_query_str(text, &pairs) != 0) return query;
  for (const evkeyval* pair = pairs.tqh_first; pair != nullptr; pair = pair->next.tqe_next) {
    query[pair->key] = pair->value;
  }
  evhttp_clear_headers(&pairs);
  return query;
}

class EventServer final : public HttpServer {
 public:
  EventServer(Listener listener, Owned<SSL_CTX> tls, PendingConnections& pending_connections,
              Site site)
      : listener_(std::move(listener)),
        tls_(std::move(tls)),
        pending_connections_(pending_connections),
        site_(std::move(site)) {}

  ~EventServer() override {
    if (!serving_.joinable()) return;
    event_base_loopexit(base_.get(), nullptr);
    serving_.join();
  }

  absl::Status Serve() {
    if (base_ == nullptr || http_ == nullptr) return absl::InternalError("cannot start libevent");
    evhttp_set_allowed_methods(http_.get(), EVHTTP_REQ_GET | EVHTTP_REQ_HEAD);
    evhttp_set_max_headers_size(http_.get(), kMaxHeaderBytes);
    evhttp_set_max_body_size(http_.get(), 0);
    evhttp_set_timeout(http_.get(), kIdleSeconds);
    evhttp_set_bevcb(
        http_.get(),
        [](event_base* /*base*/, void* self) {
          return static_cast<EventServer*>(self)->NewConnection();
        },
        this);
    evhttp_set_gencb(
        http_.get(),
        [](evhttp_request* request, void* self) {
          static_cast<EventServer*>(self)->Reply(request);
        },
        this);
    for (Descriptor& socket : listener_.sockets) {
      if (evhttp_accept_socket(http_.get(), socket.release()) != 0) {
        return absl::InternalError("libevent does not take the socket");
      }
    }
    serving_ = std::thread([this] { event_base_dispatch(base_.get()); });
    return absl::OkStatus();
  }

 private:
  struct AcceptedConnection {
    PendingConnections& pending_connections;
    bufferevent* connection;
  };

  bufferevent* NewConnection() {
    bufferevent* const connection =
        tls_ == nullptr
            ? bufferevent_socket_new(base_.get(), -1, BEV_OPT_CLOSE_ON_FREE)
            : bufferevent_openssl_socket_new(base_.get(), -1, SSL_new(tls_.get()),
                                             BUFFEREVENT_SSL_ACCEPTING, BEV_OPT_CLOSE_ON_FREE);
    if (connection == nullptr) return nullptr;
    // libevent gives `connection` its socket only after this function returns, so add it to the
    // pending connections from a later callback. The extra reference keeps it alive until then.
    bufferevent_incref(connection);
    event_base_once(base_.get(), -1, EV_TIMEOUT, OnAccepted,
                    new AcceptedConnection{pending_connections_, connection}, nullptr);
    return connection;
  }

  static void OnAccepted(evutil_socket_t /*none*/, std::int16_t /*events*/, void* argument) {
    const std::unique_ptr<AcceptedConnection> accepted(static_cast<AcceptedConnection*>(argument));
    accepted->pending_connections.Add(bufferevent_getfd(accepted->connection),
                                      std::chrono::steady_clock::now());
    bufferevent_decref(accepted->connection);
  }

  Page Answer(evhttp_request* request) const {
    const evhttp_uri* uri = evhttp_request_get_evhttp_uri(request);
    const char* path = evhttp_uri_get_path(uri);
    const PageRequest asked{path == nullptr ? "" : path, QueryOf(uri),
                            HeaderOf(request, "Authorization")};
    if (std::optional<Page> refusal = site_.refuse(asked)) return *std::move(refusal);
    bufferevent* const connection =
        evhttp_connection_get_bufferevent(evhttp_request_get_connection(request));
    pending_connections_.MarkAuthenticated(PeerOf(bufferevent_getfd(connection)));
    return site_.answer(asked);
  }

  void Reply(evhttp_request* request) const {
    const Page page = Answer(request);
    evkeyvalq* const headers = evhttp_request_get_output_headers(request);
    evhttp_add_header(headers, "Content-Type", page.content_type.c_str());
    evhttp_add_header(headers, "Content-Security-Policy",
                      "default-src 'self'; frame-ancestors 'none'");
    evhttp_add_header(headers, "X-Content-Type-Options", "nosniff");
    evhttp_add_header(headers, "Cache-Control", "no-store");
    evhttp_add_header(headers, "Referrer-Policy", "no-referrer");
    if (page.status == 401)
      evhttp_add_header(headers, "WWW-Authenticate", "Basic realm=\"gradsync\"");
    if (evhttp_request_get_command(request) != EVHTTP_REQ_HEAD) {
      evbuffer_add(evhttp_request_get_output_buffer(request), page.body.data(), page.body.size());
    }
    evhttp_send_reply(request, page.status, nullptr, nullptr);
  }

  Listener listener_;
  const Owned<SSL_CTX> tls_;
  PendingConnections& pending_connections_;
  const Site site_;
  const Owned<event_base> base_{event_base_new(), event_base_free};
  const Owned<evhttp> http_{evhttp_new(base_.get()), evhttp_free};
  std::thread serving_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(
    Listener listener, const TlsFiles& tls, PendingConnections& pending_connections, Site site) {
  evthread_use_pthreads();
  event_set_log_callback([](int /*severity*/, const char* /*entry*/) {});
  GRADSYNC_ASSIGN_OR_RETURN(Owned<SSL_CTX> context, TlsContext(tls));
  auto server = std::make_unique<EventServer>(std::move(listener), std::move(context),
                                              pending_connections, std::move(site));
  GRADSYNC_RETURN_IF_ERROR(server->Serve());
  return server;
}

}  // namespace gradsync::server
