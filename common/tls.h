// One side's files for TLS.
#ifndef GRADSYNC_COMMON_TLS_H_
#define GRADSYNC_COMMON_TLS_H_

#include <string>

#include "absl/status/statusor.h"

namespace gradsync {

// Paths; each may be empty.
struct TlsFiles {
  // From GRADSYNC_TLS_CA, GRADSYNC_TLS_CERT and GRADSYNC_TLS_KEY.
  static TlsFiles FromEnvironment();

  std::string authority;  // Who must have signed the other side's certificate.
  std::string certificate;
  std::string key;
};

// Their contents.
struct TlsPems {
  std::string authority;
  std::string certificate;
  std::string key;
};

// Checks that each holds what it should and that the key fits, which gRPC would not explain.
absl::StatusOr<TlsPems> ReadTlsFiles(const TlsFiles& files);

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_TLS_H_
