// Reads, makes and compares tokens, and reads the files of keys and certificates. No error message
// quotes a secret.
//
// An argument called `what` names the source of a value for error messages, such as "--tls-key".
#ifndef GRADSYNC_COMMON_SECRETS_H_
#define GRADSYNC_COMMON_SECRETS_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace gradsync {

// Returns the contents of a file of up to 1 MiB. Fails with INVALID_ARGUMENT.
absl::StatusOr<std::string> ReadSmallFile(const std::string& what, const std::string& path);

// Reads a token from a file, drops a byte order mark and surrounding white space, and checks the
// rest with CheckToken().
absl::StatusOr<std::string> ReadTokenFile(const std::string& what, const std::string& path);

// Reads a token from the environment variable `variable`, or from the file named by the variable
// with the suffix _FILE. Returns an empty string if neither is set, and fails if both are.
absl::StatusOr<std::string> TokenFromEnvironment(const std::string& variable);

// Fails with INVALID_ARGUMENT unless `token` can be sent in an HTTP header: it must be 1 to 1,024
// printable ASCII characters.
absl::Status CheckToken(const std::string& what, std::string_view token);

// Returns 256 random bits, in hexadecimal.
std::string NewToken();

// Returns the SHA-256 hash of `bytes`, in hexadecimal.
std::string Digest(std::string_view bytes);

// Compares two secrets. The time that this takes does not reveal where they differ.
bool SecretsMatch(std::string_view given, std::string_view expected);

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_SECRETS_H_
