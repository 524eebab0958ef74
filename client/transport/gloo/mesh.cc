// Uses only Gloo's transport layer. Gloo's rendezvous API differs between the versions that
// distributions ship, while createPair() and connect() do not.
#include "client/transport/gloo/mesh.h"

#include <gloo/transport/context.h>
#include <gloo/transport/tcp/address.h>
#include <gloo/transport/tcp/attr.h>
#include <gloo/transport/tcp/device.h>
#include <net/if.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <string_view>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

constexpr std::uint64_t kSentinelTag = 0;
constexpr std::uint64_t kHandshakeTag = 1;

// Chooses the network interface as PyTorch does: the one named in GLOO_SOCKET_IFNAME, or else the
// one with the address of the host's name, or else loopback. If the variable names several
// interfaces, only the first is used.
absl::StatusOr<std::shared_ptr<gloo::transport::Device>> OpenDevice() {
  const char* const setting = std::getenv("GLOO_SOCKET_IFNAME");
  const std::string_view names = setting == nullptr ? "" : setting;
  gloo::transport::tcp::attr attributes;
  attributes.iface = names.substr(0, names.find(','));
  if (!names.empty() && if_nametoindex(attributes.iface.c_str()) == 0) {
    return absl::FailedPreconditionError(
        absl::StrFormat("GLOO_SOCKET_IFNAME=%s names no network interface of this host", setting));
  }
  try {
    return gloo::transport::tcp::CreateDevice(attributes);
  } catch (const std::exception& error) {
    if (!names.empty()) {
      return absl::FailedPreconditionError(
          absl::StrFormat("GLOO_SOCKET_IFNAME=%s names an interface that Gloo cannot use: %s",
                          setting, error.what()));
    }
  }
  return gloo::transport::tcp::CreateDevice("127.0.0.1");
}

bool IsSameEndpoint(const sockaddr_storage& a, const sockaddr_storage& b) {
  if (a.ss_family != b.ss_family || PortOf(a) != PortOf(b)) return false;
  if (a.ss_family == AF_INET) {
    return reinterpret_cast<const sockaddr_in&>(a).sin_addr.s_addr ==
           reinterpret_cast<const sockaddr_in&>(b).sin_addr.s_addr;
  }
  return std::memcmp(&reinterpret_cast<const sockaddr_in6&>(a).sin6_addr,
                     &reinterpret_cast<const sockaddr_in6&>(b).sin6_addr, sizeof(in6_addr)) == 0;
}

// Extracts the address at which member `owner` listens for member `other`. `listing` is the result
// of the owner's Listen(): an address for each of its peers, in order and all of one length.
std::vector<char> AddressIn(const std::string& listing, int owner, int other, int size) {
  const std::size_t length = listing.size() / (size - 1);
  const char* const begin = listing.data() + (length * (other < owner ? other : other - 1));
  return {begin, begin + length};
}

absl::Status LostPeer(int peer, const std::exception& error) {
  return absl::UnavailableError(
      absl::StrFormat("lost the connection to member %d (Gloo: %s)", peer, error.what()));
}

}  // namespace

bool HasGloo() { return true; }

Mesh::Mesh(const TransportOptions& options, std::vector<int> members, const Monitor& monitor)
    : members_(std::move(members)),
      member_(static_cast<int>(std::ranges::find(members_, options.member) - members_.begin())),
      size_(static_cast<int>(members_.size())),
      timeout_(options.timeout),
      monitor_(monitor) {}

Mesh::~Mesh() = default;

absl::StatusOr<std::string> Mesh::Listen() {
  std::string listing;
  if (size_ == 1) return listing;
  try {
    GRADSYNC_ASSIGN_OR_RETURN(device_, OpenDevice());
    context_ = device_->createContext(member_, size_);
    context_->setTimeout(timeout_);
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == member_) continue;
      const std::vector<char> address = context_->createPair(peer)->address().bytes();
      listing.append(address.begin(), address.end());
    }
  } catch (const std::exception& error) {
    return absl::UnavailableError(absl::StrCat("Gloo cannot open a port: ", error.what()));
  }
  return listing;
}

absl::Status Mesh::Connect(const std::vector<std::string>& addresses) {
  if (size_ == 1) return absl::OkStatus();
  std::vector<sockaddr_storage> own_ports;
  std::vector<sockaddr_storage> peer_ports;
  sentinels_.resize(size_);
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == member_) continue;
    if (addresses[peer].size() != addresses[member_].size()) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "member %d uses another transport, or another version of Gloo", members_[peer]));
    }
    GRADSYNC_RETURN_IF_ERROR(monitor_.status());
    try {
      using gloo::transport::tcp::Address;
      const std::vector<char> theirs = AddressIn(addresses[peer], peer, member_, size_);
      own_ports.push_back(
          Address(AddressIn(addresses[member_], member_, peer, size_)).getSockaddr());
      peer_ports.push_back(Address(theirs).getSockaddr());
      context_->getPair(peer)->connect(theirs);
      sentinels_[peer] = context_->createUnboundBuffer(&sentinel_memory_, 1);
      sentinels_[peer]->recv(peer, kSentinelTag);
    } catch (const std::exception& error) {
      return absl::UnavailableError(absl::StrFormat(
          "cannot connect to member %d; GLOO_SOCKET_IFNAME chooses the network (Gloo: %s)",
          members_[peer], error.what()));
    }
  }
  // Gloo hides its descriptors, so find its sockets by address. One end of each connection is a
  // port that this member or the peer opened in Listen().
  fork_guard_.emplace([&](const sockaddr_storage& local, const sockaddr_storage& remote) {
    for (std::size_t i = 0; i < own_ports.size(); ++i) {
      if (IsSameEndpoint(local, own_ports[i]) || IsSameEndpoint(remote, peer_ports[i])) return true;
    }
    return false;
  });
  return Handshake();
}

// Exchanges one byte with each peer. A peer that has received this member's byte needs nothing more
// from this member in order to finish connecting.
absl::Status Mesh::Handshake() {
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == member_) continue;
    std::array<std::byte, 2> bytes = {};
    PeerChannel channel(*this, peer, bytes);
    channel.Receive(kHandshakeTag, std::span(bytes).first(1));
    channel.Send(kHandshakeTag, std::span(bytes).last(1));
    GRADSYNC_RETURN_IF_ERROR(channel.Drain());
  }
  return absl::OkStatus();
}

void Mesh::Interrupt() {
  const MutexLock lock(awaited_mutex_);
  if (awaited_ == nullptr) return;
  awaited_->abortWaitRecv();
  awaited_->abortWaitSend();
}

// Destroys Gloo's objects instead of calling its closeConnections(), which would reset the
// connections and discard the data that the kernel has yet to deliver.
void Mesh::Close() {
  sentinels_.clear();
  context_.reset();
  device_.reset();
  fork_guard_.reset();
}

// Aborting first makes the wait return at once. The wait throws only if the connection has closed.
bool Mesh::IsClosed(int peer) {
  try {
    sentinels_[peer]->abortWaitRecv();
    sentinels_[peer]->waitRecv();
    return false;
  } catch (const std::exception&) {
    return true;
  }
}

void Mesh::SetAwaited(gloo::transport::UnboundBuffer* buffer) {
  const MutexLock lock(awaited_mutex_);
  awaited_ = buffer;
}

absl::Status Mesh::CheckClosedPeers() {
  for (PeerChannel* const channel : channels_) {
    if (channel->peer_closed_ || !IsClosed(channel->peer_)) continue;
    channel->peer_closed_ = true;
    GRADSYNC_RETURN_IF_ERROR(channel->Drain());
  }
  return absl::OkStatus();
}

PeerChannel::PeerChannel(Mesh& mesh, int peer, std::span<std::byte> memory)
    : mesh_(mesh), peer_(peer), memory_(memory) {
  mesh_.channels_.push_back(this);
}

PeerChannel::~PeerChannel() { std::erase(mesh_.channels_, this); }

void PeerChannel::Send(std::uint64_t tag, std::span<std::byte> part) {
  Post(Direction::kSend, tag, part);
}

void PeerChannel::Receive(std::uint64_t tag, std::span<std::byte> part) {
  Post(Direction::kReceive, tag, part);
}

absl::Status PeerChannel::AwaitReceived(std::int64_t count) {
  return Await(Direction::kReceive, count);
}

absl::Status PeerChannel::Drain() {
  GRADSYNC_RETURN_IF_ERROR(Await(Direction::kReceive, receives_.posted));
  return Await(Direction::kSend, sends_.posted);
}

void PeerChannel::Post(Direction direction, std::uint64_t tag, std::span<std::byte> part) {
  if (part.empty() || !status_.ok()) return;
  try {
    if (!buffer_) buffer_ = mesh_.context_->createUnboundBuffer(memory_.data(), memory_.size());
    const std::size_t offset = part.data() - memory_.data();
    if (direction == Direction::kSend) {
      buffer_->send(peer_, tag, offset, part.size());
    } else {
      buffer_->recv(peer_, tag, offset, part.size());
    }
    ++CountsOf(direction).posted;
  } catch (const std::exception& error) {
    status_ = LostPeer(mesh_.members_[peer_], error);
  }
}

absl::Status PeerChannel::Await(Direction direction, std::int64_t count) {
  // A failed Send() or Receive() on any channel makes the whole collective fail, so report it now
  // instead of first waiting for this channel's peer.
  for (const PeerChannel* const channel : mesh_.channels_)
    GRADSYNC_RETURN_IF_ERROR(channel->status_);
  const absl::Cleanup not_waiting = [this] { mesh_.SetAwaited(nullptr); };
  MessageCounts& counts = CountsOf(direction);
  const Clock::time_point deadline = Clock::now() + mesh_.timeout_;
  while (counts.completed < count) {
    mesh_.SetAwaited(buffer_.get());
    GRADSYNC_RETURN_IF_ERROR(mesh_.monitor_.status());
    // Everything that a closed peer sent has been delivered already, so wait as briefly as Gloo
    // allows.
    const auto remaining = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    const std::chrono::milliseconds shortest{1};
    const auto limit = peer_closed_ ? shortest : std::max(remaining, shortest);
    try {
      if (direction == Direction::kSend ? buffer_->waitSend(limit) : buffer_->waitRecv(limit)) {
        ++counts.completed;
      } else {
        GRADSYNC_RETURN_IF_ERROR(mesh_.CheckClosedPeers());
      }
    } catch (const std::exception& error) {
      if (peer_closed_) return LostPeer(mesh_.members_[peer_], error);
      if (Clock::now() >= deadline) {
        return absl::DeadlineExceededError(absl::StrFormat(
            "waited %d ms for member %d", mesh_.timeout_.count(), mesh_.members_[peer_]));
      }
      // Gloo throws even if the awaited message arrived just before the connection closed, so try
      // once more before reporting the peer as lost.
      peer_closed_ = true;
    }
  }
  return absl::OkStatus();
}

}  // namespace gradsync::internal
