// Tokens, keys and certificates: reading, making and comparing them. No error quotes one.
#ifndef GRADSYNC_COMMON_SECRETS_H_
#define GRADSYNC_COMMON_SECRETS_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace gradsync {

// The contents of a small file. `what` names it in an error, such as "--tls-key".
absl::StatusOr<std::string> ReadSmallFile(const std::string& what, const std::string& path);

// Without a byte order mark or surrounding white space. The rest must be printable ASCII.
absl::StatusOr<std::string> ReadTokenFile(const std::string& what, const std::string& path);

// From `variable`, or from the file that `variable`_FILE names. Empty if neither is set.
absl::StatusOr<std::string> TokenFromEnvironment(const std::string& variable);

// INVALID_ARGUMENT unless `token` can be sent in a header.
absl::Status CheckToken(const std::string& what, std::string_view token);

// 256 random bits, in hexadecimal.
std::string NewToken();

// SHA-256, in hexadecimal.
std::string Digest(std::string_view bytes);

// Takes a time that says nothing of where they differ.
bool SecretsMatch(std::string_view given, std::string_view expected);

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_SECRETS_H_
