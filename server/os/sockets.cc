#include "server/os/sockets.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <memory>
#include <set>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/status_macros.h"

namespace gradsync::server {
namespace {

using Resolved = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

absl::Status CannotListen(const Address& address, const std::string& reason) {
  return absl::UnavailableError(
      absl::StrCat("cannot listen on ", address.ToString(), ": ", reason));
}

absl::StatusOr<Resolved> Resolve(const Address& address) {
  const std::string host(absl::StripSuffix(absl::StripPrefix(address.host, "["), "]"));
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const int error = getaddrinfo(host.c_str(), nullptr, &hints, &first);
  if (error != 0) return CannotListen(address, gai_strerror(error));
  return Resolved(first, freeaddrinfo);
}

in_port_t& PortIn(sockaddr* address) {
  return address->sa_family == AF_INET ? reinterpret_cast<sockaddr_in*>(address)->sin_port
                                       : reinterpret_cast<sockaddr_in6*>(address)->sin6_port;
}

// Returns a socket that listens on `resolved` at `port`. If `port` is zero, sets it to the port
// that the kernel picked. On failure the descriptor is empty, and errno says why.
Descriptor Bind(addrinfo& resolved, std::uint16_t& port) {
  Descriptor bound(socket(resolved.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!bound) return bound;
  const int yes = 1;
  const int no = 0;
  setsockopt(bound.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  if (resolved.ai_family == AF_INET6)
    setsockopt(bound.get(), IPPROTO_IPV6, IPV6_V6ONLY, &no, sizeof no);
  PortIn(resolved.ai_addr) = htons(port);
  constexpr int kBacklog = 65535;  // The kernel lowers this to net.core.somaxconn.
  if (bind(bound.get(), resolved.ai_addr, resolved.ai_addrlen) != 0 ||
      listen(bound.get(), kBacklog) != 0 ||
      getsockname(bound.get(), resolved.ai_addr, &resolved.ai_addrlen) != 0) {
    return {};
  }
  port = ntohs(PortIn(resolved.ai_addr));
  return bound;
}

}  // namespace

absl::StatusOr<bool> IsLoopback(const Address& address) {
  GRADSYNC_ASSIGN_OR_RETURN(const Resolved all, Resolve(address));
  for (const addrinfo* resolved = all.get(); resolved != nullptr; resolved = resolved->ai_next) {
    const bool loopback =
        resolved->ai_family == AF_INET
            ? ntohl(reinterpret_cast<sockaddr_in*>(resolved->ai_addr)->sin_addr.s_addr) >> 24U ==
                  IN_LOOPBACKNET
            : IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<sockaddr_in6*>(resolved->ai_addr)->sin6_addr);
    if (!loopback) return false;
  }
  return true;
}

absl::StatusOr<Listener> Listen(const Address& address) {
  GRADSYNC_ASSIGN_OR_RETURN(const Resolved all, Resolve(address));
  Listener listener{address};
  std::set<std::string> tried;  // A hosts file may give an address twice.
  for (addrinfo* resolved = all.get(); resolved != nullptr; resolved = resolved->ai_next) {
    if (!tried.emplace(reinterpret_cast<const char*>(resolved->ai_addr), resolved->ai_addrlen)
             .second)
      continue;
    if (Descriptor bound = Bind(*resolved, listener.address.port)) {
      listener.sockets.push_back(std::move(bound));
    } else if (errno == EADDRINUSE) {
      return CannotListen(address, "the port is already in use");
    } else if (errno != EAFNOSUPPORT && errno != EADDRNOTAVAIL) {
      return CannotListen(address, std::generic_category().message(errno));
    }
  }
  if (!listener.sockets.empty()) return listener;
  if (address.host == "[::]") return Listen({"0.0.0.0", address.port});
  return CannotListen(address, "it is not an address of this host");
}

std::string PeerOf(int socket) {
  sockaddr_storage peer = {};
  socklen_t size = sizeof peer;
  auto* const address = reinterpret_cast<sockaddr*>(&peer);
  std::array<char, NI_MAXHOST> host = {};
  if (getpeername(socket, address, &size) != 0 ||
      getnameinfo(address, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST) != 0) {
    return "";
  }
  const absl::string_view plain = absl::StripPrefix(host.data(), "::ffff:");
  return absl::StrCat(plain.substr(0, plain.find('%')), ":", ntohs(PortIn(address)));
}

}  // namespace gradsync::server
