// Creates gRPC channels to a coordinator, for ranks, launchers and gradsyncctl alike. All functions
// are inline, so that the common library need not link gRPC. Include this only from a target that
// does.
#ifndef GRADSYNC_COMMON_GRPC_CLIENT_H_
#define GRADSYNC_COMMON_GRPC_CLIENT_H_

#include <grpcpp/client_context.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <memory>
#include <string>

#include "common/protocol.h"
#include "common/resolve_address.h"
#include "common/status_macros.h"
#include "common/tls.h"

namespace gradsync {

// Returns TLS credentials if `files` names a certificate authority, and otherwise credentials for
// an unencrypted connection.
inline absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ChannelCredentials(
    const TlsFiles& files) {
  if (files.authority.empty() && !files.certificate.empty()) {
    return absl::InvalidArgumentError(
        "a TLS certificate is given, but no authority by which to know the coordinator; set "
        "GRADSYNC_TLS_CA");
  }
  GRADSYNC_ASSIGN_OR_RETURN(const TlsPems pems, ReadTlsFiles(files));
  if (pems.authority.empty()) return grpc::InsecureChannelCredentials();
  return grpc::SslCredentials({pems.authority, pems.key, pems.certificate});
}

// Creates a channel to `address`, which is HOST:PORT, ignoring any HTTP proxy in the environment.
// Fails with UNAVAILABLE if the host's name does not resolve.
inline absl::StatusOr<std::shared_ptr<grpc::Channel>> NewChannel(
    const std::string& address, const TlsFiles& tls, grpc::ChannelArguments arguments = {}) {
  GRADSYNC_ASSIGN_OR_RETURN(const auto credentials, ChannelCredentials(tls));
  GRADSYNC_ASSIGN_OR_RETURN(const std::string target, ResolveTarget(address));
  // The target is numeric, so tell gRPC which name the server's certificate must have.
  arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, address);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  return grpc::CreateCustomChannel(target, credentials, arguments);
}

// Makes the call of `context` present `token`, unless the token is empty.
inline void AttachToken(const std::string& token, grpc::ClientContext& context) {
  if (!token.empty()) context.AddMetadata("authorization", "Bearer " + token);
}

// Returns advice about TLS to append to the message of a connection that failed with `error`. The
// advice starts with a space. It is empty if the connection was refused, which TLS cannot cause.
inline std::string TlsAdvice(const TlsFiles& files, const std::string& error) {
  if (error.find("refused") != std::string::npos) return "";
  if (files.authority.empty()) return " If it uses TLS, set GRADSYNC_TLS_CA.";
  return " Check that it uses TLS, that GRADSYNC_TLS_CA signed its certificate for that host name, "
         "and that GRADSYNC_TLS_CERT and GRADSYNC_TLS_KEY are set if it asks for them.";
}

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_GRPC_CLIENT_H_
