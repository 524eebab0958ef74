// Reads and checks the certificate, key and certificate authority of one end of a TLS connection.
#ifndef GRADSYNC_COMMON_TLS_H_
#define GRADSYNC_COMMON_TLS_H_

#include <string>

#include "absl/status/statusor.h"

namespace gradsync {

// The paths of PEM files. An empty path means that the file is not used.
struct TlsFiles {
  // Takes the paths from GRADSYNC_TLS_CA, GRADSYNC_TLS_CERT and GRADSYNC_TLS_KEY.
  static TlsFiles FromEnvironment();

  std::string authority;  // The authority that must have signed the other end's certificate.
  std::string certificate;
  std::string key;
};

// The contents of the files that a TlsFiles names.
struct TlsPems {
  std::string authority;
  std::string certificate;
  std::string key;
};

// Reads `files`, and checks that each holds what it should and that the key belongs to the
// certificate. gRPC would reject such mistakes without saying why. Fails with INVALID_ARGUMENT.
absl::StatusOr<TlsPems> ReadTlsFiles(const TlsFiles& files);

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_TLS_H_
