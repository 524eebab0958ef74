#include "server/rpc/authenticator.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <string>
#include <string_view>

#include "absl/strings/str_replace.h"

namespace gradsync::server {
namespace {

std::string_view AuthorizationOf(const grpc::ServerContextBase& context) {
  const auto found = context.client_metadata().find("authorization");
  if (found == context.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
}

// The caller's address in the form that PeerOf() returns. gRPC gives it as a URI, such as
// "ipv4:10.0.0.1:80" or "ipv6:%5B::1%25lo%5D:80".
std::string CallerOf(const grpc::ServerContextBase& context) {
  const std::string uri = context.peer();
  const std::string peer = absl::StrReplaceAll(uri.substr(uri.find(':') + 1),
                                               {{"%5B", ""}, {"%5D", ""}, {"[", ""}, {"]", ""}});
  const std::size_t port = peer.rfind(':');
  if (port == std::string::npos) return "";
  return peer.substr(0, std::min(peer.find('%'), port)) + peer.substr(port);
}

grpc::Status RecordOutcome(const Authenticator& authenticator,
                           const grpc::ServerContextBase& context, const absl::Status& outcome) {
  // From this count on, only refusals whose number is a power of two are logged, so that a client
  // which keeps retrying cannot fill the log.
  constexpr std::uint64_t kAllLoggedUpTo = 16;
  if (outcome.ok()) {
    authenticator.pending_connections.MarkAuthenticated(CallerOf(context));
  } else if (const std::uint64_t count = authenticator.counters.Count(Refusal::kToken);
             count < kAllLoggedUpTo || std::has_single_bit(count)) {
    spdlog::warn("refused {}: {} (refusal {})", CallerOf(context), std::string(outcome.message()),
                 count);
  }
  return ToGrpc(outcome);
}

}  // namespace

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

grpc::Status Authenticator::CheckWorker(const grpc::ServerContextBase& context) const {
  return RecordOutcome(*this, context, tokens.CheckWorker(AuthorizationOf(context)));
}

grpc::Status Authenticator::CheckAdmin(const grpc::ServerContextBase& context) const {
  return RecordOutcome(*this, context, tokens.CheckAdmin(AuthorizationOf(context)));
}

}  // namespace gradsync::server
