// What every gRPC client of a coordinator needs. Only for files that include gRPC anyway.
#ifndef GRADSYNC_COMMON_DIALLING_H_
#define GRADSYNC_COMMON_DIALLING_H_

#include <grpcpp/client_context.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <memory>
#include <string>

#include "common/protocol.h"
#include "common/resolve.h"
#include "common/status_macros.h"
#include "common/tls.h"

namespace gradsync {

// TLS if `files` has an authority.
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

// A channel to HOST:PORT that uses no proxy. UNAVAILABLE if the host's name does not resolve.
inline absl::StatusOr<std::shared_ptr<grpc::Channel>> NewChannel(
    const std::string& address, const TlsFiles& tls, grpc::ChannelArguments arguments = {}) {
  GRADSYNC_ASSIGN_OR_RETURN(const auto credentials, ChannelCredentials(tls));
  GRADSYNC_ASSIGN_OR_RETURN(const std::string target, ResolveTarget(address));
  arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, address);  // What a certificate must name.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  return grpc::CreateCustomChannel(target, credentials, arguments);
}

inline void ShowToken(const std::string& token, grpc::ClientContext& context) {
  if (!token.empty()) context.AddMetadata("authorization", "Bearer " + token);
}

// What to check when a connection fails with `error`, in sentences. Empty if it is not about TLS.
inline std::string TlsAdvice(const TlsFiles& files, const std::string& error) {
  if (error.find("refused") != std::string::npos) return "";
  if (files.authority.empty()) return " If it uses TLS, set GRADSYNC_TLS_CA.";
  return " Check that it uses TLS, that GRADSYNC_TLS_CA signed its certificate for that host name, "
         "and that GRADSYNC_TLS_CERT and GRADSYNC_TLS_KEY are set if it asks for them.";
}

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_DIALLING_H_
