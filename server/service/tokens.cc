#include "server/service/tokens.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/secrets.h"

namespace gradsync::server {
namespace {

std::string TokenIn(std::string_view authorization) {
  const absl::string_view header(authorization.data(), authorization.size());
  const absl::string_view rest =
      absl::StripAsciiWhitespace(header.substr(std::min(header.find(' '), header.size())));
  if (absl::StartsWithIgnoreCase(header, "Bearer ")) return std::string(rest);
  std::string login;
  if (!absl::StartsWithIgnoreCase(header, "Basic ") || !absl::Base64Unescape(rest, &login))
    return "";
  return std::string(absl::StripAsciiWhitespace(login.substr(login.find(':') + 1)));
}

absl::Status CheckRole(std::string_view authorization, const std::string& expected,
                       const std::string& other, const char* role, const char* variable) {
  if (expected.empty()) return absl::OkStatus();
  const std::string given = TokenIn(authorization);
  if (SecretsMatch(given, expected)) return absl::OkStatus();
  const char* problem = "is wrong";
  if (given.empty()) {
    problem = "is missing";
  } else if (SecretsMatch(given, other)) {
    problem = "is wrong: the worker and admin tokens have been mixed up";
  }
  return absl::UnauthenticatedError(
      absl::StrCat("the ", role, " token ", problem, "; set ", variable, "_FILE or ", variable));
}

}  // namespace

absl::Status Tokens::CheckWorker(std::string_view authorization) const {
  return CheckRole(authorization, worker, admin, "worker", "GRADSYNC_TOKEN");
}

absl::Status Tokens::CheckAdmin(std::string_view authorization) const {
  return CheckRole(authorization, admin, worker, "admin", "GRADSYNC_ADMIN_TOKEN");
}

}  // namespace gradsync::server
