#include "client/vote/net/sockets.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/environment.h"
#include "common/protocol.h"
#include "common/secrets.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

// An address must fit a `Hello.vote_address`.
constexpr std::size_t kMaxHosts = 12;
constexpr std::size_t kRandomDigits = 32;

std::string RandomText() { return NewToken().substr(0, kRandomDigits); }

Descriptor NewSocket(int family) {
  Descriptor made(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  // An accepted socket inherits this from its listener.
  const int on = 1;
  if (made && family != AF_UNIX) setsockopt(made.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  return made;
}

sockaddr_un AbstractAddress(const std::string& name) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  name.copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  return address;
}

template <typename Address>
absl::StatusOr<std::unique_ptr<Socket>> ListenAt(int family, const Address& address) {
  Descriptor listener = NewSocket(family);
  const int off = 0;
  if (family == AF_INET6) setsockopt(listener.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
  if (!listener ||
      bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    return absl::ErrnoToStatus(errno, "cannot listen for the job's other ranks");
  }
  return std::make_unique<Socket>(std::move(listener));
}

// Lower for an interface that the user has chosen for the job's tensors. NCCL's list has prefixes,
// or exact names after "=", or prefixes to avoid after "^".
int Preference(absl::string_view interface) {
  const auto names = [&](absl::string_view list) {
    const bool is_exact = absl::ConsumePrefix(&list, "=");
    return std::ranges::any_of(
        std::vector<absl::string_view>(absl::StrSplit(list, ',', absl::SkipEmpty())),
        [&](absl::string_view name) {
          return is_exact ? interface == name : absl::StartsWith(interface, name);
        });
  };
  const std::string nccl = Setting("NCCL_SOCKET_IFNAME");
  if (names("=" + Setting("GLOO_SOCKET_IFNAME")) || names(nccl)) return 0;
  const bool is_avoided = absl::StartsWith(nccl, "^") && names(nccl.substr(1));
  return is_avoided || names("docker,br-,virbr") ? 2 : 1;
}

// This host's addresses that another host might reach, best first.
std::vector<std::string> OwnHosts() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return {};
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(list, freeifaddrs);
  std::vector<std::pair<int, std::string>> found;
  for (const ifaddrs* each = list; each != nullptr; each = each->ifa_next) {
    const int family = each->ifa_addr == nullptr ? AF_UNSPEC : each->ifa_addr->sa_family;
    std::array<char, NI_MAXHOST> host = {};
    if ((family != AF_INET && family != AF_INET6) ||
        (each->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP ||
        getnameinfo(each->ifa_addr, family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6),
                    host.data(), host.size(), nullptr, 0, NI_NUMERICHOST) != 0) {
      continue;
    }
    // A link-local address, which has a scope, means nothing on another host.
    if (!absl::StrContains(host.data(), '%')) {
      found.emplace_back(Preference(each->ifa_name), host.data());
    }
  }
  std::ranges::stable_sort(found, {}, &std::pair<int, std::string>::first);
  found.resize(std::min(found.size(), kMaxHosts));
  std::vector<std::string> hosts;
  hosts.reserve(found.size());
  for (auto& [preference, host] : found) hosts.push_back(std::move(host));
  return hosts;
}

absl::StatusOr<std::unique_ptr<Socket>> ConnectTo(const sockaddr& address, socklen_t size) {
  Descriptor made = NewSocket(address.sa_family);
  if (!made || (connect(made.get(), &address, size) != 0 && errno != EINPROGRESS)) {
    return absl::ErrnoToStatus(errno, "connect");
  }
  return std::make_unique<Socket>(std::move(made));
}

}  // namespace

absl::StatusOr<Listeners> Listen(bool one_node) {
  Listeners listeners;
  v1::VoteAddress& address = listeners.address;
  address.set_network(NetworkSpace());
  address.set_socket_name("gradsync-vote-" + RandomText());
  address.set_child_key(RandomText());
  address.set_parent_key(RandomText());
  GRADSYNC_ASSIGN_OR_RETURN(listeners.sockets.emplace_back(),
                            ListenAt(AF_UNIX, AbstractAddress(address.socket_name())));
  if (one_node) return listeners;

  auto tcp = ListenAt(AF_INET6, sockaddr_in6{.sin6_family = AF_INET6});
  if (!tcp.ok()) tcp = ListenAt(AF_INET, sockaddr_in{.sin_family = AF_INET});
  GRADSYNC_ASSIGN_OR_RETURN(listeners.sockets.emplace_back(), std::move(tcp));
  sockaddr_storage bound = {};
  socklen_t size = sizeof(bound);
  getsockname(listeners.sockets.back()->descriptor(), reinterpret_cast<sockaddr*>(&bound), &size);
  address.set_port(PortOf(bound));
  for (std::string& host : OwnHosts()) address.add_hosts(std::move(host));
  return listeners;
}

std::unique_ptr<Socket> Accept(const Socket& listener) {
  Descriptor accepted(
      accept4(listener.descriptor(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  return accepted ? std::make_unique<Socket>(std::move(accepted)) : nullptr;
}

std::vector<std::string> RoutesTo(const v1::VoteAddress& address) {
  std::vector<std::string> routes(address.hosts().begin(), address.hosts().end());
  const bool is_known = !address.network().empty();
  if (is_known && address.network() == NetworkSpace()) return {""};
  if (!is_known || routes.empty()) routes.insert(routes.begin(), "");
  return routes;
}

absl::StatusOr<std::unique_ptr<Socket>> Dial(const v1::VoteAddress& address,
                                             const std::string& route) {
  if (route.empty()) {
    const sockaddr_un local = AbstractAddress(address.socket_name());
    return ConnectTo(reinterpret_cast<const sockaddr&>(local), sizeof(local));
  }
  const addrinfo hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* parsed = nullptr;
  if (getaddrinfo(route.c_str(), absl::StrCat(address.port()).c_str(), &hints, &parsed) != 0) {
    return absl::InvalidArgumentError("not an address");
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(parsed, freeaddrinfo);
  return ConnectTo(*parsed->ai_addr, parsed->ai_addrlen);
}

}  // namespace gradsync::internal
