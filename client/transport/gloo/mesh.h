// Gloo's TCP connections between all members, behind calls that can be interrupted and that name
// the peer when they fail. No other file includes Gloo or sees its exceptions.
#ifndef GRADSYNC_CLIENT_TRANSPORT_GLOO_MESH_H_
#define GRADSYNC_CLIENT_TRANSPORT_GLOO_MESH_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/base/fork_guard.h"
#include "client/transport/monitor.h"

namespace gloo::transport {
class Context;
class Device;
class UnboundBuffer;
}  // namespace gloo::transport

namespace gradsync::internal {

class PeerChannel;

// One thread, made by StartThread(), makes every call but Interrupt().
class Mesh {
 public:
  // Among `members` of the group, this one included, which it numbers from 0 but for in errors. A
  // failure in `monitor` ends waits, once Interrupt() is called.
  Mesh(const TransportOptions& options, std::vector<int> members, const Monitor& monitor);
  ~Mesh();

  [[nodiscard]] int member() const { return member_; }
  [[nodiscard]] int size() const { return size_; }

  // Opens this member's ports, and returns what the others need to reach them.
  absl::StatusOr<std::string> Listen();

  // Takes every member's result of Listen(). It cannot be interrupted, and may wait for a dead
  // peer until the timeout.
  absl::Status Connect(const std::vector<std::string>& addresses);

  // Has the current wait check for a failure, and for closed connections: Gloo tells nobody when
  // one closes in the middle of a message. Never blocks.
  void Interrupt();

  // Closes the connections behind the data already sent. There must be no PeerChannel.
  void Close();

 private:
  friend class PeerChannel;

  absl::Status Greet();
  [[nodiscard]] bool IsClosed(int peer);
  void SetAwaited(gloo::transport::UnboundBuffer* buffer);
  // Fails if any channel still expects something of a peer that has closed.
  absl::Status CheckClosedPeers();

  const std::vector<int> members_;
  const int member_;
  const int size_;
  const std::chrono::milliseconds timeout_;
  const Monitor& monitor_;

  std::optional<ForkGuard> fork_guard_;
  std::shared_ptr<gloo::transport::Device> device_;
  std::shared_ptr<gloo::transport::Context> context_;
  // By peer, a receive that nobody answers, and so ends only with the connection.
  std::vector<std::unique_ptr<gloo::transport::UnboundBuffer>> sentinels_;
  std::byte sentinel_memory_{};
  std::vector<PeerChannel*> channels_;

  std::mutex awaited_mutex_;
  gloo::transport::UnboundBuffer* awaited_ = nullptr;
};

// Messages between one range of memory and one peer. A send goes to the peer's oldest receive with
// the same tag, which must have the same length. Empty messages are skipped on both sides. An
// error in Send() or Receive() is returned by the next wait.
class PeerChannel {
 public:
  // `memory` is borrowed until destruction.
  PeerChannel(Mesh& mesh, int peer, std::span<std::byte> memory);
  ~PeerChannel();

  PeerChannel(const PeerChannel&) = delete;
  PeerChannel& operator=(const PeerChannel&) = delete;

  [[nodiscard]] int peer() const { return peer_; }

  // `part` lies within the channel's memory.
  void Send(std::uint64_t tag, std::span<std::byte> part);
  void Receive(std::uint64_t tag, std::span<std::byte> part);

  // Waits until `count` messages have been received since construction.
  absl::Status AwaitReceived(std::int64_t count);

  // Waits until all messages have been received, or handed to the kernel.
  absl::Status Drain();

 private:
  friend class Mesh;

  enum class Direction : std::uint8_t { kSend, kReceive };
  struct Tally {
    std::int64_t posted = 0;
    std::int64_t completed = 0;
  };

  Tally& TallyOf(Direction direction) { return direction == Direction::kSend ? sends_ : receives_; }
  void Post(Direction direction, std::uint64_t tag, std::span<std::byte> part);
  absl::Status Await(Direction direction, std::int64_t count);

  Mesh& mesh_;
  const int peer_;
  const std::span<std::byte> memory_;
  std::unique_ptr<gloo::transport::UnboundBuffer> buffer_;
  Tally sends_;
  Tally receives_;
  bool peer_closed_ = false;
  absl::Status status_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_GLOO_MESH_H_
