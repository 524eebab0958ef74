// TCP connections between every pair of members, made with Gloo. Unlike Gloo's own calls, these can
// be interrupted, and their errors name the peer. No other file includes Gloo or sees its
// exceptions.
#ifndef GRADSYNC_CLIENT_TRANSPORT_GLOO_MESH_H_
#define GRADSYNC_CLIENT_TRANSPORT_GLOO_MESH_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/base/fork_guard.h"
#include "client/transport/support/monitor.h"
#include "common/mutex.h"

namespace gloo::transport {
class Context;
class Device;
class UnboundBuffer;
}  // namespace gloo::transport

namespace gradsync::internal {

class PeerChannel;

// Whether this build has Gloo. Without it, a mesh can have only one member.
bool HasGloo();

// One member's connections to all the others. One thread makes every call except Interrupt(). That
// thread must come from StartThread(), or a write to a dead peer would raise SIGPIPE.
class Mesh {
 public:
  // `members` lists the members of the group that are to be connected, including this one. The mesh
  // numbers them from 0 in that order; only error messages use their numbers in the group.
  // `monitor` must outlive the mesh. A failure in `monitor` ends a wait once Interrupt() is called.
  Mesh(const TransportOptions& options, std::vector<int> members, const Monitor& monitor);
  ~Mesh();

  [[nodiscard]] int member() const { return member_; }
  [[nodiscard]] int size() const { return size_; }

  // Opens a port for each peer, and returns the addresses, which the caller gives to all members.
  absl::StatusOr<std::string> Listen();

  // Connects to every peer. `addresses` holds each member's result of Listen(). Connecting cannot
  // be interrupted, and may wait for a dead peer until the timeout.
  absl::Status Connect(const std::vector<std::string>& addresses);

  // Wakes the current wait, which then checks the monitor for a failure and the connections for a
  // peer that has gone. Call this regularly during a wait, because Gloo wakes nobody when a
  // connection closes in the middle of a message. Never blocks, and may be called from any thread.
  void Interrupt();

  // Closes the connections. Data that was already sent is still delivered. All PeerChannels must
  // have been destroyed.
  void Close();

 private:
  friend class PeerChannel;

  absl::Status Handshake();
  [[nodiscard]] bool IsClosed(int peer);
  void SetAwaited(gloo::transport::UnboundBuffer* buffer);
  // Fails if a peer has closed its connection while a channel still has unfinished messages with
  // that peer.
  absl::Status CheckClosedPeers();

  const std::vector<int> members_;
  const int member_;
  const int size_;
  const std::chrono::milliseconds timeout_;
  const Monitor& monitor_;

  std::optional<ForkGuard> fork_guard_;
  std::shared_ptr<gloo::transport::Device> device_;
  std::shared_ptr<gloo::transport::Context> context_;
  // For each peer, a receive that no send ever matches. It ends only when the connection closes,
  // which is how IsClosed() can tell.
  std::vector<std::unique_ptr<gloo::transport::UnboundBuffer>> sentinels_;
  std::byte sentinel_memory_{};
  std::vector<PeerChannel*> channels_;  // Each PeerChannel lists itself here while it lives.

  Mutex awaited_mutex_;
  // The buffer on which a channel is blocked now, for Interrupt() to wake. Null if there is none.
  gloo::transport::UnboundBuffer* awaited_ ABSL_GUARDED_BY(awaited_mutex_) = nullptr;
};

// Sends and receives parts of one range of memory, to and from one peer.
//
// A send is matched with the peer's oldest receive that has the same tag, and the two must have the
// same length. Empty messages are skipped on both sides. Send() and Receive() do not block; if one
// fails, the next wait returns the error.
class PeerChannel {
 public:
  // `mesh` and `memory` must outlive the channel.
  PeerChannel(Mesh& mesh, int peer, std::span<std::byte> memory);
  ~PeerChannel();

  PeerChannel(const PeerChannel&) = delete;
  PeerChannel& operator=(const PeerChannel&) = delete;

  [[nodiscard]] int peer() const { return peer_; }

  // Each queues one message. `part` must lie within the channel's memory.
  void Send(std::uint64_t tag, std::span<std::byte> part);
  void Receive(std::uint64_t tag, std::span<std::byte> part);

  // Waits until this channel has received `count` messages in all.
  absl::Status AwaitReceived(std::int64_t count);

  // Waits until every queued receive is complete, and every queued send has been handed to the
  // kernel.
  absl::Status Drain();

 private:
  friend class Mesh;

  enum class Direction : std::uint8_t { kSend, kReceive };
  struct MessageCounts {
    std::int64_t posted = 0;
    std::int64_t completed = 0;
  };

  MessageCounts& CountsOf(Direction direction) {
    return direction == Direction::kSend ? sends_ : receives_;
  }
  void Post(Direction direction, std::uint64_t tag, std::span<std::byte> part);
  absl::Status Await(Direction direction, std::int64_t count);

  Mesh& mesh_;
  const int peer_;
  const std::span<std::byte> memory_;
  std::unique_ptr<gloo::transport::UnboundBuffer> buffer_;
  MessageCounts sends_;
  MessageCounts receives_;
  bool peer_closed_ = false;
  absl::Status status_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_GLOO_MESH_H_
