// Is compiled instead of mesh.cc in a build without Gloo. A mesh of one member, as all ranks on one
// host have, needs no connections and still works. A larger one gives a clear error.
#include <utility>

#include "client/transport/gloo/mesh.h"

// Mesh destroys members of this type, so the type must be complete. No such object is ever made.
class gloo::transport::UnboundBuffer {};

namespace gradsync::internal {
namespace {

absl::Status NoGloo() {
  return absl::FailedPreconditionError(
      "gradsync was built without Gloo, which moves host memory between ranks that share none; "
      "build it again with Debian's libgloo-dev");
}

}  // namespace

bool HasGloo() { return false; }

Mesh::Mesh(const TransportOptions& options, std::vector<int> members, const Monitor& monitor)
    : members_(std::move(members)),
      member_(0),
      size_(static_cast<int>(members_.size())),
      timeout_(options.timeout),
      monitor_(monitor) {}

Mesh::~Mesh() = default;

// NOLINTNEXTLINE(readability-make-member-function-const): the version in mesh.cc is not const.
absl::StatusOr<std::string> Mesh::Listen() {
  if (size_ > 1) return NoGloo();
  return "";
}

// The rest has nothing to do for one member, and is not reached for more.
absl::Status Mesh::Connect(const std::vector<std::string>& /*addresses*/) {
  return absl::OkStatus();
}
void Mesh::Interrupt() {}
void Mesh::Close() {}

PeerChannel::PeerChannel(Mesh& mesh, int peer, std::span<std::byte> memory)
    : mesh_(mesh), peer_(peer), memory_(memory) {}
PeerChannel::~PeerChannel() = default;
void PeerChannel::Send(std::uint64_t /*tag*/, std::span<std::byte> /*part*/) {}
void PeerChannel::Receive(std::uint64_t /*tag*/, std::span<std::byte> /*part*/) {}
absl::Status PeerChannel::AwaitReceived(std::int64_t /*count*/) { return NoGloo(); }
absl::Status PeerChannel::Drain() { return NoGloo(); }

}  // namespace gradsync::internal
