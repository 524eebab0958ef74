#include "common/resolve_address.h"

#include <netdb.h>

#include <array>
#include <memory>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/text.h"

namespace gradsync {

absl::StatusOr<std::string> ResolveTarget(const std::string& address) {
  const std::size_t colon = address.rfind(':');
  const std::string host(absl::StripSuffix(absl::StripPrefix(address.substr(0, colon), "["), "]"));
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &first); error != 0) {
    return absl::UnavailableError(
        absl::StrCat("cannot resolve ", Quote(host), ": ", gai_strerror(error)));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);

  // All addresses in a gRPC target must be of one family, so IPv4 addresses are written in their
  // IPv6-mapped form. gRPC reaches those even on a host without IPv6.
  std::vector<std::string> targets;
  for (const addrinfo* found = first; found != nullptr; found = found->ai_next) {
    std::array<char, NI_MAXHOST> numeric = {};
    getnameinfo(found->ai_addr, found->ai_addrlen, numeric.data(), numeric.size(), nullptr, 0,
                NI_NUMERICHOST);
    targets.push_back(absl::StrCat(found->ai_family == AF_INET ? "[::ffff:" : "[",
                                   absl::StrReplaceAll(numeric.data(), {{"%", "%25"}}),
                                   "]:", address.substr(colon + 1)));
  }
  return "ipv6:" + absl::StrJoin(targets, ",");
}

}  // namespace gradsync
