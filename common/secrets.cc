#include "common/secrets.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <random>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/environment.h"
#include "common/status_macros.h"
#include "common/text.h"

namespace gradsync {
namespace {

constexpr std::size_t kMaxSmallFileBytes = 1U << 20U;
constexpr std::size_t kMaxTokenBytes = 1024;

absl::StatusOr<std::string> CleanToken(const std::string& what, absl::string_view text) {
  std::string token(absl::StripAsciiWhitespace(absl::StripPrefix(text, "\xEF\xBB\xBF")));
  GRADSYNC_RETURN_IF_ERROR(CheckToken(what, token));
  return token;
}

}  // namespace

absl::StatusOr<std::string> ReadSmallFile(const std::string& what, const std::string& path) {
  std::string contents(kMaxSmallFileBytes + 1, '\0');
  std::FILE* const file = std::fopen(path.c_str(), "re");
  int error = file == nullptr ? errno : 0;
  if (file != nullptr) {
    contents.resize(std::fread(contents.data(), 1, contents.size(), file));
    if (std::ferror(file) != 0) error = errno;
    std::fclose(file);
  }
  if (error == 0 && contents.size() > kMaxSmallFileBytes) error = EFBIG;
  if (error == 0) return std::string(contents.data(), contents.size());
  // A user may have given the secret itself where its path was expected. So the error quotes `path`
  // only if it looks like a path.
  const bool is_path = path.find_first_of("/.") != std::string::npos && !path.starts_with("-----");
  return absl::InvalidArgumentError(absl::StrCat(what, ": cannot read ",
                                                 is_path ? Quote(path) : "the file that it names",
                                                 ": ", std::generic_category().message(error)));
}

absl::StatusOr<std::string> ReadTokenFile(const std::string& what, const std::string& path) {
  GRADSYNC_ASSIGN_OR_RETURN(const std::string contents, ReadSmallFile(what, path));
  return CleanToken(what, contents);
}

absl::StatusOr<std::string> TokenFromEnvironment(const std::string& variable) {
  const std::string file_variable = variable + "_FILE";
  const std::string token = Setting(variable.c_str());
  const std::string path = Setting(file_variable.c_str());
  if (!token.empty() && !path.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat(variable, " and ", file_variable, " are both set; keep one"));
  }
  if (!path.empty()) return ReadTokenFile(file_variable, path);
  return token.empty() ? token : CleanToken(variable, token);
}

absl::Status CheckToken(const std::string& what, std::string_view token) {
  if (token.empty()) return absl::InvalidArgumentError(what + ": the token is empty");
  const auto is_printable = [](char c) { return absl::ascii_isprint(c); };
  if (token.size() <= kMaxTokenBytes && std::ranges::all_of(token, is_printable)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat(what, ": a token is one line of at most ", kMaxTokenBytes,
                   " printable ASCII characters; make one with `openssl rand -hex 32`"));
}

std::string NewToken() {
  std::random_device source("/dev/urandom");
  std::string token;
  for (int word = 0; word < 8; ++word)
    absl::StrAppend(&token, absl::Hex(source(), absl::kZeroPad8));
  return token;
}

std::string Digest(std::string_view bytes) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return absl::BytesToHexString(digest);
}

bool SecretsMatch(std::string_view given, std::string_view expected) {
  const std::string left = Digest(given);
  return CRYPTO_memcmp(left.data(), Digest(expected).data(), left.size()) == 0;
}

}  // namespace gradsync
